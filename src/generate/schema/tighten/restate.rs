//! Keywords that llguidance lacks, said in those that it has. One that cannot be is left in place,
//! for llguidance to refuse by name.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::formats::pattern_of;
use super::items;
use crate::error::{Result, ensure};

type Schema = Map<String, Value>;

/// These never rule a value out.
const NOTES: [&str; 7] = [
    "$comment",
    "contentSchema",
    "default",
    "deprecated",
    "description",
    "examples",
    "title",
];

/// The JSON pointer of a `$ref` within the same document.
pub(crate) fn pointer_of(schema: &Schema) -> Option<String> {
    let fragment = schema.get("$ref")?.as_str()?.strip_prefix('#')?;
    Some(percent_decode_str(fragment).decode_utf8_lossy().into())
}

pub(super) fn allows_all(schema: &Value) -> bool {
    match schema {
        Value::Object(own) => own.keys().all(|key| NOTES.contains(&key.as_str())),
        _ => *schema == true,
    }
}

/// The keywords of `schema` that say something, or those of the schema that it only refers to.
fn rules_of(schema: &Value, root: &Value) -> Option<Schema> {
    let rules = |schema: &Value| {
        let mut own = schema.as_object()?.clone();
        own.retain(|key, _| !NOTES.contains(&key.as_str()));
        Some(own)
    };
    let own = rules(schema)?;
    match pointer_of(&own) {
        Some(pointer) if own.len() == 1 => rules(root.pointer(&pointer)?),
        _ => Some(own),
    }
}

/// Removes the keywords that rule nothing out where they stand.
pub(super) fn drop_idle_keywords(schema: &mut Schema) {
    let has = |key: &str| schema.contains_key(key);
    let count = |key: &str| schema.get(key).and_then(Value::as_u64);
    let rules_out = |kind: &str| match schema.get("type") {
        Some(Value::Array(kinds)) => kinds.iter().all(|own| own != kind),
        own => own.is_some_and(|own| own != kind),
    };
    let is_empty = |own: &Value| allows_all(own) || *own == json!([]);
    let is_idle = |key: &str, value: &Value| match key {
        "contentSchema" | "deprecated" => true,
        "format" => rules_out("string"),
        "not" => *value == false,
        "if" => !has("then") && !has("else"),
        "then" | "else" => !has("if"),
        "uniqueItems" => {
            *value == false || rules_out("array") || count("maxItems").is_some_and(|most| most < 2)
        }
        "contains" => count("minContains") == Some(0) && !has("maxContains"),
        "minContains" => !has("contains") || (*value == 0 && !has("maxContains")),
        "maxContains" => !has("contains"),
        "propertyNames" | "unevaluatedProperties" => allows_all(value) || rules_out("object"),
        "unevaluatedItems" => allows_all(value) || rules_out("array"),
        "dependencies" | "dependentRequired" | "dependentSchemas" => value
            .as_object()
            .is_some_and(|all| all.values().all(is_empty)),
        _ => false,
    };
    let mut idle = Vec::new();
    for (key, value) in schema.iter() {
        if is_idle(key, value) {
            idle.push(key.clone());
        }
    }
    schema.retain(|key, _| !idle.contains(key));
}

/// A list of names becomes `properties`, and a pattern for them `patternProperties`.
pub(super) fn property_names(schema: &mut Schema, root: &Value) -> Result<()> {
    let names = schema.get("propertyNames");
    let Some(mut rules) = names.and_then(|own| rules_of(own, root)) else {
        return Ok(());
    };
    if rules.get("type").is_some_and(|kind| kind == "string") {
        rules.shift_remove("type");
    }
    let is_filled = |own: &Value| *own != json!({}) && *own != json!([]);
    let is_set = |key: &str| schema.get(key).is_some_and(is_filled);
    let any_value = schema
        .get("additionalProperties")
        .unwrap_or(&Value::Bool(true));
    let (key, restated) = if rules.is_empty() {
        schema.shift_remove("propertyNames");
        return Ok(());
    } else if is_set("patternProperties") {
        return Ok(());
    } else if let Some(names) = listed_values(&rules) {
        let required = items(schema.get("required"));
        ensure!(
            required.iter().all(|name| names.contains(name)),
            "no value fits the schema: \"propertyNames\" rules out a required property"
        );
        let mut properties = Schema::new();
        for name in names.iter().filter_map(Value::as_str) {
            let own = schema.get("properties").and_then(|all| all.get(name));
            properties.insert(name.to_owned(), own.unwrap_or(any_value).clone());
        }
        ("properties", properties.into())
    } else if let Some(pattern) = name_pattern(&rules)
        && !is_set("properties")
        && !is_set("required")
    {
        ("patternProperties", json!({ pattern: any_value }))
    } else {
        return Ok(());
    };
    schema.shift_remove("propertyNames");
    schema.insert(key.to_owned(), restated);
    schema.insert("additionalProperties".to_owned(), false.into());
    Ok(())
}

/// The values of a schema that is nothing but a list of them.
fn listed_values(rules: &Schema) -> Option<Vec<Value>> {
    match Vec::from_iter(rules)[..] {
        [(key, Value::Array(values))] if key == "enum" => Some(values.clone()),
        [(key, value)] if key == "const" => Some(vec![value.clone()]),
        _ => None,
    }
}

/// One pattern that says all that `rules` say of a name.
fn name_pattern(rules: &Schema) -> Option<String> {
    let text = |key: &str| rules.get(key).and_then(Value::as_str);
    let length = |key: &str| rules.get(key).map(Value::to_string);
    let has_only = |keys: &[&str]| rules.keys().all(|key| keys.contains(&key.as_str()));
    if has_only(&["minLength", "maxLength"]) {
        let least = length("minLength").unwrap_or("0".to_owned());
        let most = length("maxLength").unwrap_or_default();
        return Some(format!("^.{{{least},{most}}}$"));
    }
    if !has_only(&["format", "pattern"]) {
        return None;
    }
    // zod gives a format together with the pattern that spells it out.
    match text("pattern") {
        Some(pattern) => Some(pattern.to_owned()),
        None => pattern_of(text("format")?),
    }
}
