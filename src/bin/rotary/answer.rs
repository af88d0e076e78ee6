//! An answer of `generate`, as JSON and as text.

use rotary_lm::{Completion, Prompt};
use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Serialize)]
pub struct Answer<'a> {
    prompt: &'a str,
    seed: u64,
    #[serde(flatten)]
    completion: Completion,
    /// Those of the prompt's record.
    #[serde(skip)]
    fields: &'a Map<String, Value>,
}

/// The first few, with their probabilities.
pub fn likeliest_choices(completion: &Completion) -> String {
    let mut choices = Vec::from_iter(&completion.choices);
    choices.sort_by(|a, b| b.1.total_cmp(&a.1));
    let shown = choices.iter().take(3);
    let shown = shown.map(|(text, probability)| format!("{text} {:.1}%", 100.0 * probability));
    format!("[{}]", Vec::from_iter(shown).join(", "))
}

impl<'a> Answer<'a> {
    pub fn new(prompt: &'a Prompt, seed: u64, completion: Completion) -> Self {
        Self {
            prompt: &prompt.text,
            seed,
            completion,
            fields: &prompt.fields,
        }
    }

    /// The record's fields but for the prompt itself.
    fn other_fields(&self) -> impl Iterator<Item = (&String, &Value)> {
        let is_prompt = |key: &str, value: &Value| key == "prompt" && *value == self.prompt;
        self.fields
            .iter()
            .filter(move |(key, value)| !is_prompt(key, value))
    }

    /// With the record's fields after its own. One whose name is taken gets `record_` before it.
    pub fn to_json(&self) -> Value {
        // By way of text, an f32 keeps its few digits.
        let text = serde_json::to_string(self).expect("an answer has only string keys");
        let mut object: Map<String, Value> =
            serde_json::from_str(&text).expect("it was written here");
        for (key, value) in self.other_fields() {
            let mut name = key.clone();
            while object.contains_key(&name) || (name != *key && self.fields.contains_key(&name)) {
                name.insert_str(0, "record_");
            }
            object.insert(name, value.clone());
        }
        object.into()
    }

    /// With the record's short fields on a line above it.
    pub fn to_text(&self) -> String {
        let mut short = Map::new();
        for (key, value) in self.other_fields() {
            if !value.is_array() && !value.is_object() && *value != self.prompt {
                short.insert(key.clone(), value.clone());
            }
        }
        let mut text = String::new();
        if !short.is_empty() {
            text = format!("{}\n", Value::from(short));
        }
        let quoted = self.prompt.replace('\n', "\n> ");
        text += &format!("> {quoted}\n{}\n", self.completion.text);
        if !self.completion.choices.is_empty() {
            text += &(likeliest_choices(&self.completion) + "\n");
        }
        text + "\n"
    }
}
