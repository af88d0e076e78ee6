//! Undoing what Arrow does to turns and tools.
//!
//! Arrow gives all the objects of a column the same keys and types. A call to one tool so gets a
//! null for each argument of every other tool, and its `2` becomes `2.0` if another row has `1.5`.
//! A model must learn neither. Files that `datasets` exports carry both on into JSON and CSV.

use serde_json::Value;

use crate::data::records::turns::{self, parsed};
use crate::json::Fields;

/// The columns that hold variables for the template.
const VARIABLES: [&str; 2] = ["chat_template_kwargs", "documents"];
/// The keywords of a schema that hold values of its own type.
const INSTANCES: [&str; 6] = ["default", "const", "enum", "examples", "minimum", "maximum"];

/// Restores a row of JSON or CSV, if it shows that it has been through Arrow.
pub(super) fn remove_if_exported(row: &mut Fields) {
    if is_exported(row) {
        remove(row, |_| true);
        // The column's other values are not at hand, and calls seldom have a `2.0` of their own.
        for value in row.0.values_mut() {
            if turns::is_list(Some(value)) {
                make_integers(value, false);
            }
        }
    }
}

/// Whether a row has a null that only Arrow would write: as the calls of a user, or as a part of a
/// tool's schema.
fn is_exported(row: &Fields) -> bool {
    let mut items = row.0.values().filter_map(Value::as_array).flatten();
    items.any(|item| {
        let is_user = item["role"] == "user" || item["from"] == "human";
        (is_user && item.get("tool_calls").is_some_and(Value::is_null))
            || (is_tool(item) && lacks_a_part(&function(item)["parameters"]))
    })
}

fn lacks_a_part(schema: &Value) -> bool {
    let members = schema.as_object().into_iter().flatten();
    let mut parts = members.filter(|(key, _)| !["default", "const"].contains(&key.as_str()));
    parts.any(|(_, part)| part.is_null() || lacks_a_part(part))
}

/// Restores the turns and tools in each column that `is_padded`. Other objects keep their nulls,
/// as those of an answer may well be meant.
pub(super) fn remove(row: &mut Fields, is_padded: impl Fn(&str) -> bool) {
    if !row.0.keys().any(|column| is_padded(column)) {
        return;
    }
    let mut tools = Vec::new();
    for (column, value) in &mut row.0 {
        if is_padded(column) {
            let own = value.as_array_mut().into_iter().flatten();
            own.filter(|item| is_tool(item)).for_each(restore_schema);
        }
        if let Value::Array(items) = parsed(value) {
            tools.extend(items.iter().map(parsed).filter(is_tool));
        }
    }
    for (column, value) in row.0.iter_mut().filter(|(column, _)| is_padded(column)) {
        if VARIABLES.contains(&column.as_str()) {
            restore(value, &Value::Null);
        } else if turns::is_list(Some(value)) || turns::is_turn(value) {
            restore_turns(value, &tools);
        }
    }
}

fn function(tool: &Value) -> &Value {
    tool.get("function")
        .filter(|inner| inner.is_object())
        .unwrap_or(tool)
}

fn is_tool(value: &Value) -> bool {
    function(value)["name"].is_string() && function(value).get("parameters").is_some()
}

/// Restores a tool, or any schema in it.
fn restore_schema(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(restore_schema),
        Value::Object(members) => {
            let own = Value::Object(members.clone());
            members
                .retain(|key, member| !member.is_null() || (key == "default" && admits_null(&own)));
            for (key, member) in members {
                if member.is_object() || !INSTANCES.contains(&key.as_str()) {
                    restore_schema(member);
                } else if let Value::Array(instances) = member {
                    instances.iter_mut().for_each(|one| restore(one, &own));
                } else {
                    restore(member, &own);
                }
            }
        }
        _ => {}
    }
}

/// Restores turns, or any part of one. The arguments of a call go by its tool's schema.
fn restore_turns(value: &mut Value, tools: &[Value]) {
    let mut functions = tools.iter().map(function);
    let called = functions.find(|function| function["name"] == value["name"]);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| restore_turns(item, tools)),
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            for (key, member) in members {
                match called.filter(|_| turns::ARGUMENTS.contains(&key.as_str())) {
                    Some(function) => restore(member, &parsed(&function["parameters"])),
                    None => restore_turns(member, tools),
                }
            }
        }
        _ => {}
    }
}

/// Drops each null member that `schema` does not allow, and makes integers of what it calls so.
fn restore(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| restore(item, &schema["items"])),
        Value::Object(members) => {
            let properties = &schema["properties"];
            members.retain(|key, member| !member.is_null() || admits_null(&properties[key]));
            for (key, member) in members {
                restore(member, &properties[key]);
            }
        }
        _ if has_type(schema, "integer") => make_integers(value, true),
        _ => {}
    }
}

/// Makes integers of the whole floats that are `inside` the arguments of a call.
fn make_integers(value: &mut Value, inside: bool) {
    match value {
        Value::Array(items) => items
            .iter_mut()
            .for_each(|item| make_integers(item, inside)),
        Value::Object(members) => {
            for (key, member) in members {
                make_integers(member, inside || turns::ARGUMENTS.contains(&key.as_str()));
            }
        }
        _ if inside && value.is_f64() => {
            if let Some(integer) = value.as_f64().and_then(as_integer) {
                *value = integer;
            }
        }
        _ => {}
    }
}

/// `number` as an integer, if it is one that a float holds exactly.
pub(super) fn as_integer(number: f64) -> Option<Value> {
    (number.fract() == 0.0 && number.abs() < 9e15).then(|| (number as i64).into())
}

fn admits_null(schema: &Value) -> bool {
    has_type(schema, "null") || schema["nullable"] == true
}

fn has_type(schema: &Value, name: &str) -> bool {
    let listed = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == name
        || listed("type").any(|kind| kind == name)
        || listed("anyOf").any(|choice| has_type(choice, name))
}
