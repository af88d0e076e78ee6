//! `uniqueItems`, which no grammar can express. The answer's JSON is followed byte by byte, and a
//! token is ruled out if it would repeat an item of such a list, or leave no way not to.

use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokTrie};
use serde_json::{Map, Value};

use super::compile::refusal;
use super::tighten::pointer_of;
use crate::error::Result;

/// A schema with `uniqueItems` somewhere in it.
pub(super) struct SchemaWithSets {
    /// The text that its value follows in an answer: none, or the start of a tool call.
    opening: String,
    schema: Value,
}

impl SchemaWithSets {
    pub(super) fn new(opening: &str, schema: &Value) -> Option<Arc<Self>> {
        let has_sets = schema.to_string().contains(r#""uniqueItems":true"#);
        has_sets.then(|| {
            Arc::new(Self {
                opening: opening.trim_end().to_owned(),
                schema: schema.clone(),
            })
        })
    }

    /// Whether the list at the end of `path` may be a set. Where a value has several possible
    /// schemas, one that says so is enough.
    fn is_set(&self, path: &[Container]) -> bool {
        let mut schemas = self.with_cases(vec![&self.schema]);
        for container in path {
            let inner = schemas.iter().flat_map(|own| container.inner_schemas(own));
            schemas = self.with_cases(inner.collect());
        }
        schemas.iter().any(|own| own["uniqueItems"] == true)
    }

    /// `schemas`, and all that they refer to or combine.
    fn with_cases<'a>(&'a self, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
        let mut all: Vec<&Value> = Vec::new();
        while let Some(schema) = schemas.pop() {
            if all.iter().any(|&seen| std::ptr::eq(seen, schema)) {
                continue;
            }
            all.push(schema);
            let pointer = schema.as_object().and_then(pointer_of);
            schemas.extend(pointer.and_then(|pointer| self.schema.pointer(&pointer)));
            for key in ["allOf", "anyOf", "oneOf"] {
                schemas.extend(schema[key].as_array().into_iter().flatten());
            }
        }
        all
    }
}

/// A list or an object that is still open.
#[derive(Clone, Default)]
struct Container {
    is_list: bool,
    is_set: bool,
    /// How many items came before the current one.
    index: usize,
    /// In an object, the current item's.
    key: String,
    /// Where the current item starts in [`Scanner::json`].
    start: usize,
    /// In a set, the text of each earlier item.
    earlier: Arc<Vec<Vec<u8>>>,
}

impl Container {
    /// What `schema` says of the current item.
    fn inner_schemas<'a>(&self, schema: &'a Value) -> Vec<&'a Value> {
        if self.is_list {
            let own = ["prefixItems", "items"].map(|key| schema[key].get(self.index));
            let others = if schema["items"].is_array() {
                "additionalItems"
            } else {
                "items"
            };
            return vec![own[0].or(own[1]).unwrap_or(&schema[others])];
        }
        let named = schema["properties"].get(&self.key);
        let patterns = schema["patternProperties"].as_object();
        let mut all = vec![named.unwrap_or(&schema["additionalProperties"])];
        all.extend(patterns.into_iter().flat_map(Map::values));
        all
    }
}

/// Where an answer is in its JSON.
#[derive(Clone, Default)]
pub(super) struct Scanner {
    schemas: Vec<Arc<SchemaWithSets>>,
    /// The whole answer, without any reasoning.
    text: Vec<u8>,
    /// The schema of the value that is being written.
    current: Option<Arc<SchemaWithSets>>,
    /// That value so far, with no white space between its parts.
    json: Vec<u8>,
    open: Vec<Container>,
    in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    pub(super) fn new(schemas: Vec<Arc<SchemaWithSets>>) -> Self {
        Self {
            schemas,
            ..Self::default()
        }
    }

    /// Reads on. Returns false if that repeats an item.
    pub(super) fn read(&mut self, bytes: &[u8]) -> bool {
        // An opening may end in a special token, such as Ministral's `[ARGS]`.
        let bytes = bytes
            .strip_prefix(&[TokTrie::SPECIAL_TOKEN_MARKER])
            .unwrap_or(bytes);
        self.schemas.is_empty() || bytes.iter().all(|&byte| self.read_byte(byte))
    }

    fn read_byte(&mut self, byte: u8) -> bool {
        if matches!(byte, b'{' | b'[') {
            self.begin_value();
        }
        self.text.push(byte);
        if self.current.is_none() {
            return true;
        }
        let was_in_string = self.in_string;
        self.in_string ^= byte == b'"' && !self.is_escaped;
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        if !was_in_string && byte.is_ascii_whitespace() {
            // This ends a number, and nothing but a comma or a bracket can follow.
            return !self.repeats();
        }
        if !was_in_string && matches!(byte, b',' | b']') && self.repeats() {
            return false;
        }
        self.json.push(byte);
        if !was_in_string {
            self.follow_structure(byte);
        }
        self.in_string || !matches!(byte, b'"' | b']' | b'}') || !self.repeats()
    }

    /// Starts afresh if the text so far is what the value of one of the schemas follows.
    fn begin_value(&mut self) {
        let text = self.text.trim_ascii_end();
        let follows = |own: &&Arc<SchemaWithSets>| match own.opening.as_bytes() {
            [] => text.is_empty(),
            opening => text.ends_with(opening),
        };
        if let Some(schema) = self.schemas.iter().find(follows) {
            self.current = Some(schema.clone());
            self.json.clear();
            self.open.clear();
        }
    }

    /// `byte` is the last of the JSON, and outside any string.
    fn follow_structure(&mut self, byte: u8) {
        let end = self.json.len();
        match (byte, self.open.last_mut()) {
            (b'{' | b'[', _) => {
                let is_set = |own: &Arc<SchemaWithSets>| own.is_set(&self.open);
                self.open.push(Container {
                    is_list: byte == b'[',
                    is_set: byte == b'[' && self.current.as_ref().is_some_and(is_set),
                    start: end,
                    ..Container::default()
                });
            }
            (b':', Some(object)) => {
                let key = serde_json::from_slice(&self.json[object.start..end - 1]);
                object.key = key.unwrap_or_default();
            }
            (b',', Some(container)) => {
                if container.is_set {
                    let item = self.json[container.start..end - 1].to_vec();
                    Arc::make_mut(&mut container.earlier).push(item);
                }
                container.index += 1;
                container.start = end;
            }
            (b'}' | b']', _) => {
                self.open.pop();
                self.current.take_if(|_| self.open.is_empty());
            }
            _ => {}
        }
    }

    /// Whether the current item, if it ends here, equals an earlier one of its set.
    fn repeats(&self) -> bool {
        let Some(set) = self.open.last().filter(|own| !own.earlier.is_empty()) else {
            return false;
        };
        let parse = |text: &[u8]| serde_json::from_slice(text).ok().map(comparable);
        let item = parse(&self.json[set.start..]);
        item.is_some() && set.earlier.iter().any(|other| parse(other) == item)
    }

    /// Whether, after `more`, the current item of some set is still the start of an earlier one.
    fn may_repeat(&self, more: &[u8]) -> bool {
        self.open.iter().any(|set| {
            let item = &self.json[set.start..];
            let mut rests = set.earlier.iter().filter_map(|own| own.strip_prefix(item));
            rests.any(|rest| rest.starts_with(more))
        })
    }

    /// Takes the tokens out of `allowed` that repeat an item, or after which `matcher` would force
    /// a repeat.
    pub(super) fn rule_out(&self, matcher: &mut Matcher, allowed: &mut SimpleVob) -> Result<()> {
        if self.schemas.is_empty() {
            return Ok(());
        }
        let tokens = matcher.tok_env().map_err(refusal)?;
        let in_set = self.open.iter().any(|own| own.is_set);
        for id in allowed.to_list() {
            let bytes = tokens.tok_trie().token(id);
            // Nearly every token is harmless for one of these reasons, which are quick to see.
            let stays_in_string = self.in_string && !bytes.contains(&b'"');
            if (stays_in_string && !self.may_repeat(bytes)) || !(in_set || bytes.contains(&b',')) {
                continue;
            }
            let mut next = self.clone();
            if !next.read(bytes) || !next.can_differ(matcher, &mut vec![id])? {
                allowed.disallow_token(id);
            }
        }
        Ok(())
    }

    /// Whether the grammar lets the answer go on to a new item from here, which is `path` ahead of
    /// `matcher`. The search never leaves the text of the earlier items, so it is short.
    fn can_differ(&self, matcher: &mut Matcher, path: &mut Vec<u32>) -> Result<bool> {
        if !self.may_repeat(&[]) {
            return Ok(true);
        }
        let tokens = matcher.tok_env().map_err(refusal)?;
        let first = if self.in_string { b' ' } else { b'!' };
        for byte in first..u8::MAX {
            let Some(id) = tokens.tok_trie().token_id(&[byte]) else {
                continue;
            };
            path.push(id);
            let mut found = matcher.validate_tokens(path).map_err(refusal)? == path.len();
            if found {
                let mut next = self.clone();
                found = next.read_byte(byte) && next.can_differ(matcher, path)?;
            }
            path.pop();
            if found {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// `value` with its numbers as floats, since `1` and `1.0` are the same item.
fn comparable(value: Value) -> Value {
    match value {
        Value::Number(number) => number.as_f64().into(),
        Value::Array(items) => items.into_iter().map(comparable).collect(),
        Value::Object(object) => {
            let entries = object.into_iter().map(|(key, own)| (key, comparable(own)));
            entries.collect()
        }
        other => other,
    }
}
