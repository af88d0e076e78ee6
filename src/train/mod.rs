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
mod legacy;
mod loss_scale;
mod manifest;
mod metrics;
mod objective;
mod optimizer;
mod output;
mod parameters;
mod plan;
mod prepare;
mod ranks;
mod report;
mod rollout;
mod run;
mod samples;
mod save;
mod settings;
mod setup;
mod source;
mod start;
mod state;
mod step_log;
mod tally;

pub use config::{ModelShape, TokenizerChoice, TrainConfig};
pub use dry_run::{DryRun, Example};
pub use job::{Start, TrainJob};
pub use objective::{Loss, Objective, Prediction};
pub use ranks::Ranks;
pub use report::{Ending, TrainReport};
pub use samples::SampleAnswer;
pub use settings::{Export, ObjectiveKind, Schedule, Training};
