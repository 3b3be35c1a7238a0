//! What a process's memory cgroup tells, in version 1 or 2: its limit, and the OOM killer's work.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

const ROOT: &str = "/sys/fs/cgroup";

fn membership(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default()
}

/// The memory cgroups that `membership` names, each followed by those above it. A container may see
/// its own at the root, under whatever name, which is therefore always among them.
fn folders(membership: &str, root: &Path) -> Vec<PathBuf> {
    let chains = membership.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = match controllers {
            "" => root.into(),
            _ if controllers.split(',').any(|name| name == "memory") => root.join("memory"),
            _ => return None,
        };
        Some(
            Path::new(path.trim_start_matches('/')).ancestors().map(move |group| mount.join(group)),
        )
    });
    chains.flatten().collect()
}

/// The RAM, or the least limit of this process's cgroup and of those above it. Shared memory counts
/// against the cgroup, where the penalty for too much is an OOM kill and not an error.
pub fn memory_limit() -> u64 {
    let limit = least_limit(&folders(&membership(std::process::id()), Path::new(ROOT)));
    let ram = nix::sys::sysinfo::sysinfo().map(|system| system.ram_total());
    limit.into_iter().chain(ram).min().unwrap_or(u64::MAX)
}

fn least_limit(folders: &[PathBuf]) -> Option<u64> {
    let files = folders
        .iter()
        .flat_map(|at| ["memory.max", "memory.limit_in_bytes"].map(|name| at.join(name)));
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

/// The OOM killer's counts at one moment. They do not say whom it took, so a rise makes it no more
/// than the likely cause of a death.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OomWatch {
    /// The cgroup's count and then the machine's, each with its file. A cgroup may be removed
    /// with its last process, and then the machine's must do.
    counts: Vec<(String, u64)>,
}

fn kills(file: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

impl OomWatch {
    /// Starts watching the cgroup of process `pid`.
    pub fn of(pid: u32) -> OomWatch {
        OomWatch::over(&folders(&membership(pid), Path::new(ROOT)), Path::new("/proc/vmstat"))
    }

    fn over(folders: &[PathBuf], machine: &Path) -> OomWatch {
        let count = |file: &Path| file.to_str().and_then(|file| Some((file.into(), kills(file)?)));
        let names = ["memory.events.local", "memory.events", "memory.oom_control"];
        let mut files = folders.iter().flat_map(|folder| names.map(|name| folder.join(name)));
        let cgroup = files.find_map(|file| count(&file));
        OomWatch { counts: cgroup.into_iter().chain(count(machine)).collect() }
    }

    /// Forgets the kills so far.
    pub fn refresh(&mut self) {
        for (file, count) in &mut self.counts {
            *count = kills(file).unwrap_or(*count);
        }
    }

    /// If there has been a kill that has not been blamed for a death yet, the words that say so.
    pub fn blame(&mut self) -> Option<&'static str> {
        let mut counts = self.counts.iter_mut();
        let (now, known) = counts.find_map(|(file, known)| Some((kills(file)?, known)))?;
        (now > *known).then(|| {
            *known += 1;
            "probably taken by the kernel's OOM killer"
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, files: &[(&str, &str)]) {
        for (file, text) in files {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), text).unwrap();
        }
    }

    #[test]
    fn the_tightest_limit_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        write(
            root.path(),
            &[
                ("job/memory.max", "3000\n"),
                ("job/step/memory.max", "max\n"),
                ("job/step/task/memory.max", "4000\n"),
                ("memory/memory.limit_in_bytes", "2000\n"),
                ("memory/job/memory.limit_in_bytes", "1000\n"),
                ("memory/job/step/memory.limit_in_bytes", "9223372036854771712\n"),
            ],
        );
        let limit = |membership| least_limit(&folders(membership, root.path()));
        assert_eq!(limit("0::/job/step/task\n"), Some(3000));
        assert_eq!(limit("4:cpu,memory:/job/step\n0::/\n"), Some(1000));
        assert_eq!(limit("5:cpu:/job\n4:memory:/docker/abc\n0::/\n"), Some(2000));
        assert_eq!(limit("0::/other\n"), None);
    }

    #[test]
    fn each_kill_in_the_cgroup_explains_one_death_and_the_machine_s_count_outlasts_it() {
        for (membership, file) in [
            ("0::/job\n", "job/memory.events"),
            ("4:memory:/job\n", "memory/job/memory.oom_control"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let root = folder.path();
            let set = |file, kills| {
                write(root, &[(file, &format!("oom_kill_disable 0\noom_kill {kills}\n"))])
            };
            set(file, 3);
            set("vmstat", 10);
            let mut watch = OomWatch::over(&folders(membership, root), &root.join("vmstat"));
            set("vmstat", 11);
            assert_eq!(watch.blame(), None);
            set(file, 4);
            assert!(watch.blame().is_some() && watch.blame().is_none());
            watch.refresh();
            fs::remove_file(root.join(file)).unwrap();
            assert_eq!(watch.blame(), None);
            set("vmstat", 12);
            assert!(watch.blame().is_some());
        }
    }
}
