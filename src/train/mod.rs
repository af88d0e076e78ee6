//! Training from scratch, fully or with LoRA: the settings, the loop, and a run folder that
//! survives a kill.

mod clock;
mod config;
mod dry_run;
mod estimate;
mod folder;
mod gradients;
mod identity;
mod job;
mod launch;
mod metrics;
mod optimizer;
mod parameters;
mod plan;
mod prepare;
mod ranks;
mod report;
mod rows;
mod run;
mod settings;
mod start;
mod state;

pub use config::{ModelShape, TokenizerChoice, TrainConfig};
pub use dry_run::DryRun;
pub use job::{Start, TrainJob};
pub use ranks::Ranks;
pub use report::{Ending, TrainReport};
pub use settings::{Export, Schedule, Training};
