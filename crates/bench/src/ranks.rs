//! Which of several machines this is.

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

/// Open MPI, other MPIs, torchrun, Slurm within a step, and a Kubernetes indexed Job. A launcher that runs inside
/// another comes first.
const LAUNCHERS: [(&str, &str); 5] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
];

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Rank {
    pub rank: u64,
    pub ranks: u64,
}

impl Rank {
    pub const ONLY: Self = Self { rank: 0, ranks: 1 };

    pub fn from_environment() -> anyhow::Result<Self> {
        let number = |name| {
            std::env::var(name).ok().map(|text| text.trim().parse().with_context(|| format!("{name} is not a number")))
        };
        let Some((rank, ranks)) = LAUNCHERS.iter().find_map(|(rank, ranks)| number(*rank).zip(number(*ranks))) else {
            ensure!(number("JOB_COMPLETION_INDEX").is_none(), "in an indexed Job, set WORLD_SIZE to its completions");
            return Ok(Self::ONLY);
        };
        let (rank, ranks) = (rank?, ranks?);
        ensure!(rank < ranks, "the environment makes this rank {rank} of {ranks}");
        Ok(Self { rank, ranks })
    }
}
