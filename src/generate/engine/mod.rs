//! Many requests at once. `step` is the loop, and each of its decisions has a file: `scheduler` says who
//! runs, `prefixes` what need not be computed again, `guess` which tokens to try ahead, and `plan`
//! which tokens share a pass.

mod config;
mod guess;
mod plan;
mod prefixes;
mod scheduler;
mod sequence;
mod step;

pub use config::EngineConfig;
pub use step::Engine;
