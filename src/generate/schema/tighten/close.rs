//! Keeping an object to the properties that its schema lists. JSON Schema allows others unless it
//! is told not to, and a model then invents keys that nobody reads.

use serde_json::{Map, Value};

use super::{all_values, items};

/// Each of these shows that an object is meant to have more keys than the listed ones.
const OPEN: [&str; 3] = ["additionalProperties", "patternProperties", "minProperties"];

/// Adds `"additionalProperties": false` to each object in `root` that lists its properties.
pub(super) fn close_objects(root: &mut Value) {
    let closes_definitions = !all_values(root).into_iter().any(needs_open_definitions);
    close(root, closes_definitions);
}

fn close(schema: &mut Value, closes_definitions: bool) {
    let Some(schema) = schema.as_object_mut() else {
        return;
    };
    let has_open_parts = needs_open_parts(schema);
    if !has_open_parts && !OPEN.iter().any(|&key| schema.contains_key(key)) {
        let required = items(schema.get("required")).to_vec();
        if let Some(Value::Object(properties)) = schema.get_mut("properties") {
            for name in required.iter().filter_map(Value::as_str) {
                properties.entry(name).or_insert(true.into());
            }
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    }
    for (key, value) in schema {
        let inner = match (key.as_str(), value) {
            ("allOf" | "anyOf" | "oneOf", _) if has_open_parts => continue,
            ("$defs" | "definitions", _) if !closes_definitions => continue,
            (
                "properties" | "patternProperties" | "$defs" | "definitions",
                Value::Object(named),
            ) => Vec::from_iter(named.values_mut()),
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(list)) => {
                Vec::from_iter(list)
            }
            ("items" | "additionalProperties", only) => vec![only],
            _ => continue,
        };
        for schema in inner {
            close(schema, closes_definitions);
        }
    }
}

/// Closing one part of a merged object would rule out the other parts' properties. Closing the
/// cases of a `oneOf` could hide that they overlap, unless a discriminator keeps them apart.
fn needs_open_parts(schema: &Map<String, Value>) -> bool {
    let may_overlap = schema.contains_key("oneOf") && !schema.contains_key("discriminator");
    may_overlap || sources_of_keys(schema) > 1
}

/// Whether such a part or case is a reference.
fn needs_open_definitions(value: &Value) -> bool {
    value.as_object().is_some_and(needs_open_parts) && refers(value)
}

fn refers(schema: &Value) -> bool {
    let lists = ["allOf", "anyOf", "oneOf"].map(|key| items(schema.get(key)));
    schema["$ref"].is_string() || lists.into_iter().flatten().any(refers)
}

/// How many parts of a schema may each name keys of one object.
fn sources_of_keys(schema: &Map<String, Value>) -> usize {
    let names_keys = |part: &&Value| part.as_object().is_some_and(|own| sources_of_keys(own) > 0);
    let parts = |key: &str| items(schema.get(key)).iter().filter(names_keys).count();
    let has = |key: &str| schema.contains_key(key);
    let sources = [
        has("properties") || has("required"),
        has("$ref"),
        parts("anyOf") > 0,
        parts("oneOf") > 0,
    ];
    sources.into_iter().filter(|&source| source).count() + parts("allOf")
}
