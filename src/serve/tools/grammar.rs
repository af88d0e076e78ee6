//! The Lark grammar that holds a model's tool calls to their schemas, in the model's own format.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::error::{Result, ensure};
use crate::generate::SchemaCompiler;
use crate::serve::calls::{ANNOTATIONS, is_plain_string};
use crate::text::{ARGUMENTS_TAG, CallFormat, GEMMA_QUOTE, Tokenizer};

/// Lark's terminals for any text, and for one that does not start as a bare call does.
const TEXTS: &str = r"
TEXT: /(.|\n)*/
PROSE: /\s*[^\s{\[](.|\n)*/
";
const XML_END: &str = "\n</parameter>\n";
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

pub(super) struct CallGrammar<'a> {
    tokenizer: &'a Tokenizer,
    format: CallFormat,
    /// The cases of the rule `call`, one for each tool.
    calls: Vec<String>,
    rules: String,
    /// The schema of each JSON value in a call, with the text that it follows.
    pub(super) values: Vec<(String, Value)>,
}

impl<'a> CallGrammar<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            format: CallFormat::of(tokenizer.template_for(true)),
            calls: Vec::new(),
            rules: String::new(),
            values: Vec::new(),
        }
    }

    /// Allows calls to the function `name`. Unless `is_enforced`, their arguments need not fit `schema`.
    pub(super) fn add_tool(&mut self, name: &str, schema: &Value, is_enforced: bool) -> Result<()> {
        let any = json!({"type": "object"});
        let whole = if is_enforced { schema } else { &any };
        let id = self.calls.len();
        let by_argument = |own: &mut Self, start: String, separator, end| -> Result<String> {
            own.add_arguments(id, arguments(name, schema, is_enforced)?, separator)?;
            Ok(format!("{} first_{id}_0 {}", json!(start), json!(end)))
        };
        let call = match self.format {
            CallFormat::Xml => {
                by_argument(self, format!("<function={name}>\n"), "", "</function>")?
            }
            CallFormat::Python => by_argument(self, format!("{name}("), ", ", ")")?,
            CallFormat::Gemma => by_argument(self, format!("call:{name}{{"), ",", "}")?,
            CallFormat::Mistral => {
                let value = self.json_value(format!("{name}{ARGUMENTS_TAG}"), whole)?;
                format!("{} {} {value}", json!(name), self.terminal(ARGUMENTS_TAG))
            }
            format => {
                let start = format!(
                    r#"{{"name": {}, "{}": "#,
                    json!(name),
                    format.arguments_key()
                );
                format!(
                    r#"{} {} "}}""#,
                    json!(start),
                    self.json_value(start.clone(), whole)?
                )
            }
        };
        self.calls.push(call);
        Ok(())
    }

    /// Adds a rule for JSON that fits `schema`, and returns its name.
    fn json_value(&mut self, opening: String, schema: &Value) -> Result<String> {
        let name = format!("json_{}", self.values.len());
        self.rules += &format!("{name}: {}\n", SchemaCompiler::rule(schema)?);
        self.values.push((opening, schema.clone()));
        Ok(name)
    }

    /// Adds the rules `first_ID_N` and `next_ID_N` for the arguments from the `N`th on. Only in the
    /// second does an argument come before them, so that they start with `separator`.
    fn add_arguments(&mut self, id: usize, mut all: Vec<Argument>, separator: &str) -> Result<()> {
        if self.format == CallFormat::Gemma {
            all.sort_by_key(|argument| argument.key.to_lowercase());
        }
        let separator = Some(json!(separator).to_string()).filter(|_| !separator.is_empty());
        for (index, argument) in all.iter().enumerate() {
            let own = self.argument(argument)?;
            let following = format!("{id}_{}", index + 1);
            for (rule, before) in [("first", ""), ("next", separator.as_deref().unwrap_or(""))] {
                self.rules += &format!("{rule}_{id}_{index}: {before} {own} next_{following}");
                if !argument.is_required {
                    self.rules += &format!(" | {rule}_{following}");
                }
                self.rules += "\n";
            }
        }
        let count = all.len();
        self.rules += &format!("first_{id}_{count}: \"\"\nnext_{id}_{count}: \"\"\n");
        Ok(())
    }

    /// Plain strings are written as the model writes them, and any other value as JSON.
    fn argument(&mut self, Argument { key, schema, .. }: &Argument) -> Result<String> {
        let (start, end, key_end) = match self.format {
            CallFormat::Xml => (
                format!("<parameter={key}>\n"),
                json!(XML_END).to_string(),
                '>',
            ),
            CallFormat::Gemma => (format!("{key}:"), String::new(), ':'),
            _ => (format!("{key}="), String::new(), '='),
        };
        ensure!(
            !key.contains([key_end, '"']),
            "this model writes an argument's name without quotes, so it cannot write {key:?}; rename that argument"
        );
        let quote = self.terminal(GEMMA_QUOTE);
        let choices = schema["enum"].as_array();
        let choices = choices.map(|own| format!("({})", own.iter().join(" | ")));
        let value = match (self.format, choices) {
            (CallFormat::Python, None) if is_plain_string(schema) => {
                format!(
                    "(python_string | {})",
                    self.json_value(start.clone(), schema)?
                )
            }
            (CallFormat::Xml, None) if is_plain_string(schema) => "xml_string".to_owned(),
            (CallFormat::Xml, Some(choices)) if is_plain_string(schema) => {
                format!("{choices} {end}")
            }
            (CallFormat::Gemma, None) if is_plain_string(schema) => format!("{quote} gemma_string"),
            (CallFormat::Gemma, Some(choices)) if is_plain_string(schema) => {
                format!("{quote} {choices} {quote}")
            }
            _ => format!("{} {end}", self.json_value(start.clone(), schema)?),
        };
        Ok(format!("{} {value}", json!(start)))
    }

    /// The whole grammar. With `allows_text`, the answer may also have words, or no call at all.
    pub(super) fn finish(&self, allows_text: bool, allows_several: bool) -> String {
        let quote = self.terminal(GEMMA_QUOTE);
        let quote_is_token = self.tokenizer.special_token_id(GEMMA_QUOTE).is_some();
        let strings = match self.format {
            CallFormat::Xml => format!("xml_string[lazy]: TEXT {}", json!(XML_END)),
            CallFormat::Python => r"python_string: /'([^'\\\n]|\\['\\nrt])*'/".to_owned(),
            CallFormat::Gemma if quote_is_token => format!("gemma_string: TEXT {quote}"),
            CallFormat::Gemma => format!("gemma_string[lazy]: TEXT {quote}"),
            _ => String::new(),
        };
        let start = self.start_rules(allows_text, allows_several);
        format!(
            "{start}call: {}\n{}{strings}\n{TEXTS}",
            self.calls.join(" | "),
            self.rules
        )
    }

    /// The rules for what stands around each `call`, as the model's template writes it.
    fn start_rules(&self, allows_text: bool, several: bool) -> String {
        let [tag, close] = self.format.tags();
        let [open, close] = [tag, close].map(|tag| self.terminal(tag));
        let list = if several {
            r#""[" call (", " call)* "]""#
        } else {
            r#""[" call "]""#
        };
        let (inside, between) = match self.format {
            CallFormat::Bare(_) if allows_text => return "start: call | PROSE\n".to_owned(),
            CallFormat::Bare(_) => return "start: call\n".to_owned(),
            CallFormat::Tagged | CallFormat::Xml => {
                (format!(r#""\n" call "\n" {close}"#), r#""\n""#)
            }
            CallFormat::List => (list.to_owned(), r#""\n""#),
            CallFormat::Python => (format!("{list} {close}"), ""),
            CallFormat::Mistral => ("call".to_owned(), ""),
            CallFormat::Gemma => (format!("call {close}"), ""),
        };
        let start = match (allows_text, several) {
            (true, true) => "(opening inside)* TEXT".to_owned(),
            (true, false) => "opening inside | TEXT".to_owned(),
            (false, true) => format!("{open} inside ({between} {open} inside)*"),
            (false, false) => format!("{open} inside"),
        };
        // Even where the tag is a token, a model can spell it out.
        let mut opening = "spelled".to_owned();
        if self.tokenizer.special_token_id(tag).is_some() {
            opening += &format!(" | TEXT {open}");
        }
        let tag = json!(tag);
        format!("start: {start}\nopening: {opening}\nspelled[lazy]: TEXT {tag}\ninside: {inside}\n")
    }

    fn terminal(&self, tag: &str) -> String {
        match self.tokenizer.special_token_id(tag) {
            Some(id) => format!("<[{id}]>"),
            None => json!(tag).to_string(),
        }
    }
}

struct Argument {
    key: String,
    schema: Value,
    is_required: bool,
}

/// The arguments of the function `name`, for a format that writes them one by one.
fn arguments(name: &str, schema: &Value, is_enforced: bool) -> Result<Vec<Argument>> {
    let keywords = schema.as_object().into_iter().flat_map(|own| own.keys());
    let known = ["type", "properties", "required", "additionalProperties"];
    let known = [&known[..], &ANNOTATIONS, &DEFINITIONS].concat();
    let other = keywords
        .map(String::as_str)
        .find(|key| !known.contains(key));
    // Each argument's schema gets the definitions, and can refer to nothing else.
    let text = schema.to_string();
    let mut targets = text.split(r##""$ref":"#"##).skip(1);
    let is_definition = |target: &str| {
        DEFINITIONS
            .iter()
            .any(|own| target.starts_with(&format!("/{own}/")))
    };
    let other = other.or((!targets.all(is_definition)).then_some("$ref"));
    ensure!(
        !is_enforced || other.is_none(),
        "this model writes a call's arguments one by one, so {:?} cannot be enforced on all those of the tool \
         {name:?}; describe each under \"properties\"",
        other.unwrap_or_default()
    );
    let required = Vec::from_iter(
        schema["required"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str),
    );
    let declared = schema["properties"]
        .as_object()
        .into_iter()
        .flat_map(|own| own.keys());
    let mut all = Vec::new();
    for key in declared
        .map(String::as_str)
        .chain(required.iter().copied())
        .unique()
    {
        let mut own = schema["properties"].get(key).cloned().unwrap_or(json!({}));
        if !is_enforced {
            own = if is_plain_string(&own) {
                json!({"type": "string"})
            } else {
                json!({})
            };
        } else if let Some(keys) = own
            .as_object_mut()
            .filter(|_| !is_plain_string(&schema["properties"][key]))
        {
            let definitions =
                DEFINITIONS.map(|name| Some((name.to_owned(), schema.get(name)?.clone())));
            keys.extend(definitions.into_iter().flatten());
        }
        all.push(Argument {
            key: key.to_owned(),
            schema: own,
            is_required: is_enforced && required.contains(&key),
        });
    }
    Ok(all)
}
