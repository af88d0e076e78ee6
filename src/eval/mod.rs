//! Measuring a model: its sizes, its answers, perplexity, passkey retrieval, and the comparison of
//! RoPE scalings.

mod answers;
mod context;
mod estimate;
mod needle;
mod passkey;
mod perplexity;
mod summary;

pub use answers::{EvaluateConfig, Evaluation, FieldScore, Miss, Scores};
pub use context::{Candidate, ContextConfig, ContextReport, ContextRow};
pub(crate) use estimate::Estimate;
pub use passkey::{PasskeyConfig, PasskeyReport, PasskeyRow, PasskeyTask};
pub use perplexity::{Perplexity, PerplexityConfig};
pub use summary::Summary;
