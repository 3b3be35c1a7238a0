//! The machine's NUMA nodes.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The folder that has `sys`, `proc` and `dev`. Tests make up a machine in another.
pub fn root() -> PathBuf {
    env::var_os("RINGFEED_TEST_ROOT").map_or("/".into(), PathBuf::from)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub id: u32,
    pub cores: Vec<usize>,
}

/// The nodes that have some of the `allowed` cores, with those. It is empty unless there are several.
pub fn nodes(root: &Path, allowed: &[usize]) -> Vec<Node> {
    let node = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        let list = fs::read_to_string(entry.path().join("cpulist")).ok()?;
        let spans = Vec::from_iter(list.trim().split(',').filter_map(|span| {
            let (first, last) = span.split_once('-').unwrap_or((span, span));
            Some(first.parse().ok()?..=last.parse().ok()?)
        }));
        let is_own = |core: &usize| spans.iter().any(|span| span.contains(core));
        let cores = Vec::from_iter(allowed.iter().copied().filter(is_own));
        (!cores.is_empty()).then_some(Node { id, cores })
    };
    let entries =
        fs::read_dir(root.join("sys/devices/system/node")).into_iter().flatten().flatten();
    let mut nodes = Vec::from_iter(entries.filter_map(node));
    nodes.sort_by_key(|node| node.id);
    if nodes.len() > 1 { nodes } else { Vec::new() }
}

/// The node for the worker in `seat`. Any number of workers is spread as the cores are.
pub fn of_seat(nodes: &[Node], seat: u32) -> Option<&Node> {
    let mut taken = vec![0; nodes.len()];
    let load =
        |taken: &[usize], at: usize| (2 * taken[at] + 1) as f64 / nodes[at].cores.len() as f64;
    let turns = std::iter::from_fn(|| {
        let next = (0..nodes.len()).min_by(|&a, &b| load(&taken, a).total_cmp(&load(&taken, b)))?;
        taken[next] += 1;
        Some(&nodes[next])
    });
    turns.take(seat as usize + 1).last()
}

#[test]
fn workers_are_spread_as_the_allowed_cores_of_two_sockets_are() {
    let root = tempfile::tempdir().unwrap();
    // The third node is memory alone.
    for (node, cores) in [(0, "0-31,64-95\n"), (1, "32-63,96-127\n"), (2, "\n")] {
        let folder = root.path().join(format!("sys/devices/system/node/node{node}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cpulist"), cores).unwrap();
    }
    let spread = |allowed: std::ops::Range<usize>, workers| {
        let nodes = nodes(root.path(), &Vec::from_iter(allowed));
        let seats = Vec::from_iter((0..workers).filter_map(|seat| Some(of_seat(&nodes, seat)?.id)));
        [0, 1].map(|node| seats.iter().filter(|&&id| id == node).count())
    };
    assert_eq!(spread(0..128, 128), [64, 64]);
    assert_eq!(spread(0..128, 2), [1, 1]);
    assert_eq!(spread(8..40, 16), [12, 4]);
    assert_eq!(spread(64..96, 8), [0, 0]);
    let cores = Vec::from_iter((32..64).chain(96..100));
    assert_eq!(nodes(root.path(), &Vec::from_iter(0..100))[1], Node { id: 1, cores });
}
