//! The `format` of a string. JSON Schema leaves it open, so tools coin their own, and most of those
//! are only a note: pydantic's `path`, or zod's `starts_with` beside the pattern that says the same.

use serde_json::{Map, Value, json};

use crate::error::{Result, ensure, invalid};

/// Those that llguidance enforces.
const ENFORCED: [&str; 10] = [
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
];
/// Formats that allow every string of one of those.
const WIDER: [(&str, &str); 8] = [
    ("idn-email", "email"),
    ("idn-hostname", "hostname"),
    ("ipvanyaddress", "ipv4"),
    ("iri", "uri"),
    ("iri-reference", "uri"),
    ("name-email", "email"),
    ("uri-reference", "uri"),
    ("url", "uri"),
];
/// The standard defines these, and we cannot enforce them.
const REFUSED: [&str; 3] = ["regex", "relative-json-pointer", "uri-template"];

/// Leaves a format that llguidance knows, or a pattern in its place, or nothing.
pub(super) fn restate_format(schema: &mut Map<String, Value>) -> Result<()> {
    let Some(format) = schema.get("format").and_then(Value::as_str) else {
        return Ok(());
    };
    if ENFORCED.contains(&format) {
        return Ok(());
    }
    if let Some((_, narrower)) = WIDER.into_iter().find(|(own, _)| *own == format) {
        // A pattern may ask for just those strings that the narrower format lacks.
        if !schema.contains_key("pattern") {
            schema.insert("format".to_owned(), narrower.into());
            return Ok(());
        }
    }
    ensure!(
        !REFUSED.contains(&format),
        "the schema cannot be enforced: give a \"pattern\" in place of the format {format:?}"
    );
    let is_near = |known: &&str| known.len() > 4 && strsim::osa_distance(known, format) == 1;
    if let Some(known) = ENFORCED.into_iter().find(is_near) {
        return Err(invalid!(
            "the schema has the unknown format {format:?}; did you mean {known:?}?"
        ));
    }
    let pattern = pattern_of(format);
    schema.shift_remove("format");
    if let Some(pattern) = pattern
        && let Value::Array(all) = schema.entry("allOf").or_insert(json!([]))
    {
        all.push(json!({ "pattern": pattern }));
    }
    Ok(())
}

/// A pattern whose strings all have this format.
pub(super) fn pattern_of(format: &str) -> Option<String> {
    let uuid = |version: &str| {
        let hex = "[0-9a-fA-F]";
        format!("^{hex}{{8}}-{hex}{{4}}-{version}{hex}{{3}}-[89abAB]{hex}{{3}}-{hex}{{12}}$")
    };
    match format {
        "uuid" => Some(uuid("[1-8]")),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            Some(uuid(&format[4..]))
        }
        "base64" | "byte" => {
            Some("^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$".to_owned())
        }
        "json-pointer" => Some("^(/([^~/]|~[01])*)*$".to_owned()),
        _ => None,
    }
}
