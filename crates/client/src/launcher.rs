//! What the launcher that started this process says about it.

use std::env;

use ringfeed_protocol::printable;

use crate::Error;

/// The variables that hold a rank and a world size, in order of precedence.
const RANK_VARIABLES: [(&str, &str); 2] =
    [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")];

fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

/// The rank, the world size, and the variables that they are from.
pub fn rank() -> Result<Option<(u32, u32, String)>, Error> {
    let number = |name: &str, text: String| {
        let refusal = || printable(&format!("{name} must be a whole number, not \"{text}\""));
        text.parse().map_err(|_| Error::Spec(refusal()))
    };
    for (rank_name, size_name) in RANK_VARIABLES {
        // sbatch sets these for the batch script too, which is one process and not rank 0 of many.
        // Only srun starts a step.
        if rank_name == "SLURM_PROCID" && variable("SLURM_JOB_ID").is_some() && !is_slurm_step() {
            break;
        }
        if let (Some(rank), Some(size)) = (variable(rank_name), variable(size_name)) {
            let from = format!("{rank_name} and {size_name}");
            return Ok(Some((number(rank_name, rank)?, number(size_name, size)?, from)));
        }
    }
    Ok(None)
}

/// Slurm's own steps, such as the batch script's, have ids from here up.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;

fn is_slurm_step() -> bool {
    variable("SLURM_STEP_ID")
        .and_then(|id| id.parse().ok())
        .is_some_and(|id: u32| id < SLURM_SPECIAL_STEPS)
}

/// The same name in all trainers that one launcher started on this node.
pub fn job() -> String {
    match (variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID")) {
        (Some(job), Some(step)) if is_slurm_step() => format!("slurm-{job}.{step}"),
        _ => format!("parent-{}", std::os::unix::process::parent_id()),
    }
}
