//! Putting workers and rings on NUMA nodes.

use std::sync::LazyLock;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use ringfeed_protocol::numa::{self, Node};

const OWN_THREAD: Pid = Pid::from_raw(0);

/// Those on which the daemon may run. It is empty unless there are several.
pub static NODES: LazyLock<Vec<Node>> = LazyLock::new(|| {
    let own = sched_getaffinity(OWN_THREAD).unwrap_or_default();
    let allowed = (0..CpuSet::count()).filter(|&core| own.is_set(core) == Ok(true));
    numa::nodes(&numa::root(), &Vec::from_iter(allowed))
});

fn pin(thread: Pid, node: &Node) -> nix::Result<()> {
    let mut cores = CpuSet::new();
    node.cores.iter().try_for_each(|&core| cores.set(core))?;
    sched_setaffinity(thread, &cores)
}

/// Pins a worker that has started no thread yet, and returns its node.
pub fn pin_worker(pid: u32, seat: u32) -> Option<u32> {
    let node = numa::of_seat(&NODES, seat)?;
    let pinned = pin(Pid::from_raw(pid as i32), node);
    pinned.inspect_err(|error| tracing::warn!("cannot pin worker {pid}: {error}")).ok()?;
    Some(node.id)
}

/// Runs `allocate` on a node's cores. Linux then takes the pages from that node while it has any, and
/// unlike `mbind` this needs no privilege in a container.
pub fn on_node<T>(node: Option<u32>, allocate: impl FnOnce() -> T) -> T {
    on(NODES.iter().find(|known| Some(known.id) == node), allocate)
}

fn on<T>(node: Option<&Node>, allocate: impl FnOnce() -> T) -> T {
    let before = node.and_then(|node| {
        sched_getaffinity(OWN_THREAD).ok().filter(|_| pin(OWN_THREAD, node).is_ok())
    });
    let allocated = allocate();
    // If this fails, the thread merely stays where it is.
    let _ = before.map(|before| sched_setaffinity(OWN_THREAD, &before));
    allocated
}

#[test]
fn a_thread_is_on_the_node_only_while_it_allocates() {
    let before = sched_getaffinity(OWN_THREAD).unwrap();
    for core in (0..CpuSet::count()).filter(|&core| before.is_set(core) == Ok(true)) {
        let node = Node { id: 1, cores: vec![core] };
        assert_eq!(on(Some(&node), nix::sched::sched_getcpu), Ok(core));
        assert_eq!(sched_getaffinity(OWN_THREAD), Ok(before));
    }
}
