//! How much memory this process may use. Shared memory counts against its cgroup, where the penalty
//! for too much is an OOM kill and not an error.

use std::path::Path;
use std::{fs, io};

/// The RAM, or the cgroup's limit if that is less.
pub fn memory_limit() -> io::Result<u64> {
    let ram = nix::sys::sysinfo::sysinfo()?.ram_total();
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    Ok(cgroup_limit(&membership, Path::new("/sys/fs/cgroup")).map_or(ram, |limit| limit.min(ram)))
}

/// The least limit of the memory cgroup that `membership` names and of those above it, in version 1
/// or 2. A container sees its own cgroup at the root, which is therefore looked at too.
fn cgroup_limit(membership: &str, root: &Path) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, name) = match controllers {
            "" => (root.into(), "memory.max"),
            _ if controllers.split(',').any(|controller| controller == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let files = Path::new(path.trim_start_matches('/')).ancestors();
        let texts = files.filter_map(|group| fs::read_to_string(mount.join(group).join(name)).ok());
        texts.filter_map(|text| text.trim().parse().ok()).min()
    });
    limits.min()
}

#[test]
fn the_tightest_limit_above_the_process_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("job/memory.max", "3000\n"),
        ("job/step/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "2000\n"),
    ] {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    assert_eq!(cgroup_limit("0::/job/step\n", root.path()), Some(3000));
    assert_eq!(cgroup_limit("5:cpu:/job\n4:memory:/docker/abc\n0::/\n", root.path()), Some(2000));
    assert_eq!(cgroup_limit("0::/other\n", root.path()), None);
}
