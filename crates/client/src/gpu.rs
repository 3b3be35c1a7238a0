//! The NUMA node of a trainer's GPU, found without calling its driver.

use std::path::{Path, PathBuf};
use std::{env, fs};

use nix::unistd::{AccessFlags, access};

const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";

/// Display controllers, and processing accelerators.
const CLASSES: [&str; 2] = ["0x03", "0x12"];

struct Gpu {
    node: Option<u32>,
    uuid: String,
}

/// `device` is the GPU's number as the framework counts, if the trainer has said.
pub fn numa_node(device: Option<u32>) -> Option<u32> {
    node_under(&ringfeed_protocol::numa::root(), device, |name| env::var(name).ok())
}

fn node_under(
    root: &Path,
    device: Option<u32>,
    variable: impl Fn(&str) -> Option<String>,
) -> Option<u32> {
    let nvidia = gpus(root, NVIDIA);
    let visible = match nvidia.is_empty() {
        false => select(nvidia, variable("CUDA_VISIBLE_DEVICES")),
        true => select(
            select(gpus(root, AMD), variable("ROCR_VISIBLE_DEVICES")),
            variable("HIP_VISIBLE_DEVICES").or_else(|| variable("CUDA_VISIBLE_DEVICES")),
        ),
    };
    let first = visible.first()?.node;
    if visible.iter().all(|gpu| gpu.node == first) {
        return first;
    }
    let local = || variable("LOCAL_RANK").or_else(|| variable("SLURM_LOCALID"))?.parse().ok();
    visible.get(device.or_else(local)? as usize)?.node
}

/// A vendor's GPUs that this process may use, in the order of their PCI addresses.
fn gpus(root: &Path, vendor: &str) -> Vec<Gpu> {
    let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    let mut devices = Vec::from_iter(devices.map(|device| device.path()));
    devices.sort();
    let gpu = |device: PathBuf| {
        let is_gpu = read(device.join("vendor")).trim() == vendor
            && CLASSES.iter().any(|class| read(device.join("class")).starts_with(class));
        let name = device.file_name().filter(|_| is_gpu)?;
        let facts = read(root.join("proc/driver/nvidia/gpus").join(name).join("information"));
        let fact = |key| facts.lines().find_map(|line| Some(line.strip_prefix(key)?.trim()));
        // A container or a Slurm job sees every GPU in sysfs, and CUDA counts only its own.
        if vendor == NVIDIA {
            let file = root.join(format!("dev/nvidia{}", fact("Device Minor:")?));
            access(&file, AccessFlags::R_OK).ok()?;
        }
        let node = read(device.join("numa_node")).trim().parse().ok();
        Some(Gpu { node, uuid: fact("GPU UUID:").unwrap_or_default().into() })
    };
    devices.into_iter().filter_map(gpu).collect()
}

/// As in CUDA, a list of numbers or starts of UUIDs ends at the first entry that names no GPU.
fn select(all: Vec<Gpu>, list: Option<String>) -> Vec<Gpu> {
    let Some(list) = list else { return all };
    let find = |name: &str| match name.parse::<usize>() {
        Ok(number) => all.get(number),
        Err(_) => all.iter().find(|gpu| !name.is_empty() && gpu.uuid.starts_with(name)),
    };
    let chosen = list.split(',').map_while(|name| find(name.trim()));
    chosen.map(|gpu| Gpu { node: gpu.node, uuid: gpu.uuid.clone() }).collect()
}
