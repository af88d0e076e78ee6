//! Making a schema one that llguidance enforces in full. That may rule out a few answers that would
//! fit, but lets none through that would not.

use serde_json::{Map, Value, json};

use crate::error::{Result, ensure, excerpt, invalid};

/// Between two parts of the JSON: a space, or a new line and its indent. With no limit, a small
/// model may write white space until it runs out of tokens.
const WHITESPACE: &str = r" |\n[ \t]{0,24}";
/// The most objects in a schema. It bounds how deep references can lead.
const MOST_OBJECTS: usize = 5000;
/// llguidance holds numbers as f64, in which whole ones are exact up to here.
const LARGEST: f64 = 9e15;

/// The keywords whose values are schemas by name, and those whose values are data.
const NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const DATA: [&str; 5] = ["const", "enum", "default", "example", "examples"];
const ANNOTATIONS: [&str; 5] = ["$schema", "$id", "$comment", "title", "description"];
/// The keywords that say something about a value, whether or not llguidance has them.
const RULES: [&str; 30] = [
    "$ref",
    "additionalProperties",
    "allOf",
    "anyOf",
    "const",
    "contains",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "if",
    "items",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "not",
    "oneOf",
    "pattern",
    "patternProperties",
    "prefixItems",
    "properties",
    "required",
    "type",
    "uniqueItems",
];

/// `schema`, tightened, and with our options for llguidance in place of any that would loosen it.
pub(super) fn tightened(schema: &Value) -> Result<Value> {
    let mut root = match schema {
        Value::Bool(true) => Map::new(),
        Value::Object(object) => object.clone(),
        other => {
            return Err(invalid!(
                "a schema is a JSON object, not {}",
                excerpt(other)
            ));
        }
    };
    let has_rule = root.keys().any(|key| RULES.contains(&key.as_str()));
    ensure!(
        has_rule || root.keys().all(|key| ANNOTATIONS.contains(&key.as_str())),
        "this is not a JSON schema, such as {{\"type\": \"object\", \"properties\": ...}}: {}",
        excerpt(schema)
    );
    ensure!(
        count_objects(schema) <= MOST_OBJECTS,
        "the schema has more than {MOST_OBJECTS} objects"
    );
    tighten(&mut root)?;
    let options = json!({"whitespace_pattern": WHITESPACE});
    root.insert("x-guidance".to_owned(), options);
    Ok(Value::Object(root))
}

fn count_objects(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(count_objects).sum(),
        Value::Object(object) => 1 + object.values().map(count_objects).sum::<usize>(),
        _ => 0,
    }
}

fn tighten(schema: &mut Map<String, Value>) -> Result<()> {
    if schema.get("uniqueItems") == Some(&Value::Bool(false)) {
        schema.shift_remove("uniqueItems");
    }
    tighten_bounds(schema)?;
    // The grammar cannot keep a model from writing one key twice, which counts once.
    let required = schema
        .get("required")
        .and_then(Value::as_array)
        .map_or(0, Vec::len);
    let least = schema.get("minProperties").and_then(Value::as_f64);
    ensure!(
        least.is_none_or(|least| least <= required.max(1) as f64),
        "the schema cannot be enforced: \"minProperties\" is above 1 and above the number of required ones"
    );
    for (key, value) in schema {
        check_spelling(key)?;
        match (key.as_str(), value) {
            ("const" | "enum", value) => check_numbers(value)?,
            (key, _) if DATA.contains(&key) => {}
            (key, Value::Object(named)) if NAMED_SCHEMAS.contains(&key) => {
                named.values_mut().try_for_each(tighten_inside)?
            }
            (_, value) => tighten_inside(value)?,
        }
    }
    Ok(())
}

fn tighten_inside(value: &mut Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(tighten_inside),
        Value::Object(schema) => tighten(schema),
        _ => Ok(()),
    }
}

fn tighten_bounds(schema: &mut Map<String, Value>) -> Result<()> {
    for (key, outward) in [
        ("minimum", -1.0),
        ("exclusiveMinimum", -1.0),
        ("maximum", 1.0),
        ("exclusiveMaximum", 1.0),
    ] {
        let Some(bound) = schema.get_mut(key).filter(|bound| bound.is_number()) else {
            continue;
        };
        if bound
            .as_f64()
            .is_some_and(|bound| bound * outward > LARGEST)
        {
            *bound = (LARGEST * outward).into();
        }
        // Below zero, llguidance would allow -0.
        if key == "exclusiveMaximum" && bound.as_f64() == Some(0.0) {
            *bound = (-1e-6).into();
        }
        check_numbers(bound)?;
    }
    Ok(())
}

fn check_numbers(value: &Value) -> Result<()> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_numbers),
        Value::Object(object) => object.values().try_for_each(check_numbers),
        _ if value.as_f64().is_some_and(|number| number.abs() > LARGEST) => Err(invalid!(
            "the schema cannot be enforced: the number {value} is beyond {LARGEST:e}; make it a string"
        )),
        _ => Ok(()),
    }
}

/// A keyword that is not known means nothing, so a slip of the finger would drop a rule.
fn check_spelling(key: &str) -> Result<()> {
    let is_near = |rule: &&str| {
        rule.len() > 5
            && rule.len().abs_diff(key.len()) <= 1
            && strsim::osa_distance(rule, key) == 1
    };
    match RULES.into_iter().find(is_near) {
        Some(rule) => Err(invalid!(
            "the schema has the unknown keyword {key:?}; did you mean {rule:?}?"
        )),
        None => Ok(()),
    }
}
