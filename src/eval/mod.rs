//! Measuring a model: its sizes, its answers, perplexity, passkey retrieval, and the comparison of
//! RoPE scalings.

mod answers;
mod check;
mod context;
mod estimate;
mod needle;
mod passkey;
mod perplexity;
mod summary;

pub use answers::{
    Comparison, Confusion, Deferral, EvaluateConfig, Evaluation, FieldScore, LabelScore, Miss,
    NamedScores, Scores,
};
pub(crate) use check::Checker;
pub use check::{Attempt, Check};
pub use context::{Candidate, ContextConfig, ContextReport, ContextRow};
pub(crate) use estimate::Estimate;
pub use passkey::{PasskeyConfig, PasskeyReport, PasskeyRow, PasskeyTask};
pub use perplexity::{Perplexity, PerplexityConfig};
pub use summary::Summary;
