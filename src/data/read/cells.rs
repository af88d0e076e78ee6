//! The lists and objects in a CSV file's cells.
//!
//! A cell has no type. It may be JSON, or a list or a dict as Python prints it, but an answer can
//! also be a text that merely looks like those. So the column's use decides.

use serde_json::Value;

use crate::data::records::Columns;
use crate::data::records::turns::{self, REASONING};
use crate::error::{Result, ensure, excerpt};
use crate::json::{self, parse_python};

/// The keys that are never text.
const STRUCTURES: [&str; 7] = [
    "messages",
    "conversations",
    "history",
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
];
/// The keys that are a text or turns.
const TEXT_OR_TURNS: [&str; 5] = ["prompt", "completion", "response", "chosen", "rejected"];
/// The keys of a turn or a tool whose text may well be JSON.
const TEXTS: [&str; 6] = [
    "content",
    "value",
    "text",
    "description",
    "default",
    "arguments",
];

/// What `cell` stands for.
pub(super) fn value(columns: &Columns, column: &str, cell: &str) -> Result<Value> {
    let key = columns.key_of(column).unwrap_or(column);
    let wants_value = columns.wants_value(column);
    let is_structure = STRUCTURES.contains(&key);
    let may_be_turns = is_structure || TEXT_OR_TURNS.contains(&key);
    if cell.is_empty() || !(wants_value || may_be_turns) {
        return Ok(cell.into());
    }
    let is_turns = |value: &Value| turns::is_list(Some(value)) || turns::is_turn(value);
    if let Ok(value) = json::parse(cell) {
        let is_wanted = (may_be_turns && turns::is_list(Some(&value)))
            || (is_structure && value.is_array())
            || columns.reaches_into(column);
        return Ok(if is_wanted { value } else { cell.into() });
    }
    let Some(printed) = parse_python(cell) else {
        let has_turns =
            cell.starts_with("[{'") && (cell.contains("'role': ") || cell.contains("'from': "));
        ensure!(
            !(may_be_turns && has_turns),
            "{column:?} has turns as Python prints them, but not all of them can be read: {}; save the \
                 data as JSON Lines or Parquet",
            excerpt(cell)
        );
        return Ok(cell.into());
    };
    let mut decoded = printed.clone();
    decode_json(&mut decoded)?;
    Ok(if is_structure || (may_be_turns && is_turns(&decoded)) {
        decoded
    } else if wants_value {
        printed
    } else {
        cell.into()
    })
}

/// `datasets` keeps the parts of a column that differ in their keys or types as JSON, and
/// `Dataset.to_csv` prints those as strings.
fn decode_json(value: &mut Value) -> Result<()> {
    match value {
        Value::String(text) if text.starts_with('{') => {
            if let Ok(decoded) = json::parse(text) {
                *value = decoded;
            }
        }
        Value::Array(items) => {
            // A list in a list is a question and its answer, which are texts.
            let mut others = items.iter_mut().filter(|item| !item.is_array());
            others.try_for_each(decode_json)?;
        }
        Value::Object(members) => {
            for (key, member) in members {
                let key = key.as_str();
                if key == "type"
                    && member
                        .as_str()
                        .is_some_and(|kind| kind.starts_with(['[', '"']))
                {
                    *member = turns::parsed(member);
                } else if !TEXTS.contains(&key) && !REASONING.contains(&key) {
                    decode_json(member)?;
                }
                // The other contents of such a column are JSON too, but look like quoted texts.
                let is_parts = || turns::parsed(member)[0]["type"] == "text";
                ensure!(
                    key != "content" || !member.is_string() || !is_parts(),
                    "a turn's content is JSON inside a list as Python prints it; save the data as JSON Lines \
                     or Parquet"
                );
            }
        }
        _ => {}
    }
    Ok(())
}
