//! Answers that fit a JSON schema. llguidance says which tokens may come next, and a hook rules out
//! the rest.

mod compile;
mod constraint;
mod reasoning;
mod sets;
mod tighten;
mod vocabulary;

pub use compile::{JsonSchema, SchemaCompiler};
#[cfg(feature = "serve")]
pub(crate) use vocabulary::Vocabulary;
