//! Making a schema one that llguidance enforces in full. That may rule out a few answers that would
//! fit, but lets none through that would not.

mod close;
mod formats;
mod restate;

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::error::{Result, ensure, excerpt, invalid};
use crate::json;
use formats::restate_format;
pub(super) use restate::pointer_of;

/// Between two parts of the JSON: a space, or a new line and its indent. With no limit, a small
/// model may write white space until it runs out of tokens.
const WHITESPACE: &str = r" |\n[ \t]{0,24}";
/// The most objects in a schema. It bounds how deep references can lead.
const MOST_OBJECTS: usize = 5000;
/// llguidance holds numbers as f64, in which whole ones are exact up to here.
const LARGEST: f64 = 9e15;

/// The keywords whose values are schemas by name, and those whose values are a schema or a list of
/// them. Under any other is data, such as the `mapping` of pydantic's `discriminator`.
const NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const SCHEMAS: [&str; 7] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "items",
    "oneOf",
    "prefixItems",
];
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
    let mut schema = schema.clone();
    json::round_long_integers(&mut schema);
    let schema = &schema;
    ensure!(
        schema.is_object() || *schema == true,
        "a schema is a JSON object, not {}",
        excerpt(schema)
    );
    let mut root = schema.as_object().cloned().unwrap_or_default();
    let has_rule = root.keys().any(|key| RULES.contains(&key.as_str()));
    ensure!(
        has_rule || root.keys().all(|key| ANNOTATIONS.contains(&key.as_str())),
        "this is not a JSON schema, such as {{\"type\": \"object\", \"properties\": ...}}: {}",
        excerpt(schema)
    );
    let objects = all_values(schema).into_iter().filter(|own| own.is_object());
    ensure!(
        objects.count() <= MOST_OBJECTS,
        "the schema has more than {MOST_OBJECTS} objects"
    );
    let mut tightener = Tightener {
        original: schema,
        references: Vec::new(),
        has_sets: false,
        has_other_references: false,
    };
    tightener.tighten(&mut root)?;
    let mut root = Value::Object(root);
    // A reference may lead under any key, as those of OpenAPI do.
    let mut followed = HashSet::new();
    while let Some(pointer) = tightener.references.pop() {
        if let Some(target) = root.pointer_mut(&pointer)
            && followed.insert(pointer)
        {
            tightener.tighten_inside(target)?;
        }
    }
    ensure!(
        !tightener.has_sets || !tightener.has_other_references,
        "the schema cannot be enforced: with \"uniqueItems\", each \"$ref\" must have the form \"#/$defs/NAME\""
    );
    ensure!(root.is_object(), "no value fits the schema");
    close::close_objects(&mut root);
    root["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(root)
}

/// `value` and everything inside it, at any depth.
fn all_values(value: &Value) -> Vec<&Value> {
    let mut all = vec![value];
    match value {
        Value::Array(items) => all.extend(items.iter().flat_map(all_values)),
        Value::Object(object) => all.extend(object.values().flat_map(all_values)),
        _ => {}
    }
    all
}

/// The items of a keyword's list. There are none if it is absent, or is no list.
fn items(list: Option<&Value>) -> &[Value] {
    list.and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

struct Tightener<'a> {
    original: &'a Value,
    /// The JSON pointers of the references that have been met.
    references: Vec<String>,
    has_sets: bool,
    /// Whether a reference is not a JSON pointer, but an anchor or an address.
    has_other_references: bool,
}

impl Tightener<'_> {
    /// Doing this twice changes nothing more.
    fn tighten(&mut self, schema: &mut Map<String, Value>) -> Result<()> {
        schema.keys().try_for_each(|key| check_spelling(key))?;
        restate::drop_idle_keywords(schema);
        restate::property_names(schema, self.original)?;
        restate_format(schema)?;
        tighten_bounds(schema)?;
        check_min_properties(schema)?;
        // The hook enforces this one.
        if schema.get("uniqueItems") == Some(&Value::Bool(true)) {
            schema.shift_remove("uniqueItems");
            self.has_sets = true;
        }
        match pointer_of(schema).filter(|own| self.original.pointer(own).is_some()) {
            Some(pointer) => self.references.push(pointer),
            None => self.has_other_references |= schema.contains_key("$ref"),
        }
        for (key, value) in schema {
            match (key.as_str(), value) {
                ("const" | "enum", value) => check_numbers(value)?,
                (key, Value::Object(named)) if NAMED_SCHEMAS.contains(&key) => {
                    named
                        .values_mut()
                        .try_for_each(|own| self.tighten_inside(own))?
                }
                (key, value) if SCHEMAS.contains(&key) => self.tighten_inside(value)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn tighten_inside(&mut self, value: &mut Value) -> Result<()> {
        // zod writes this for a value that must be absent.
        if value.get("not").is_some_and(restate::allows_all) {
            *value = false.into();
        }
        match value {
            Value::Array(items) => items
                .iter_mut()
                .try_for_each(|own| self.tighten_inside(own)),
            Value::Object(schema) => self.tighten(schema),
            _ => Ok(()),
        }
    }
}

fn check_min_properties(schema: &Map<String, Value>) -> Result<()> {
    // The grammar cannot keep a model from writing one key twice, which counts once.
    let required = items(schema.get("required")).len();
    let least = schema.get("minProperties").and_then(Value::as_f64);
    ensure!(
        least.is_none_or(|least| least <= required.max(1) as f64),
        "the schema cannot be enforced: \"minProperties\" is above 1 and above the number of required ones"
    );
    Ok(())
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
        if bound.as_f64().unwrap_or(0.0) * outward > LARGEST {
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
    for value in all_values(value) {
        ensure!(
            value.as_f64().is_none_or(|number| number.abs() <= LARGEST),
            "the schema cannot be enforced: the number {value} is beyond {LARGEST:e}; make it a string"
        );
    }
    Ok(())
}

/// A keyword that is not known means nothing, so a typo would drop a rule.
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
