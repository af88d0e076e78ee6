//! From a row of a file to a [`Record`]: a text, a prompt with its answer, a chat or a preference.

mod column_rule;
mod columns;
pub(super) mod keys;
mod labels;
pub(super) mod legacy;
pub(super) mod own_choices;
mod preference;
mod record;
pub(super) mod turns;

pub(super) use column_rule::column_names;
pub(super) use columns::Columns;
pub(super) use record::Content;
pub use record::Record;
