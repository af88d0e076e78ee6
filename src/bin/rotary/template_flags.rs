//! The flags that choose a chat template and set its variables.

use std::path::PathBuf;

use serde_json::{Map, Value};

#[derive(clap::Args)]
pub struct TemplateFlags {
    /// The chat template, in place of any that the model has: plain, chatml or a Jinja file.
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<PathBuf>,
    /// Set a variable of the template, as in enable_thinking=false. The value is JSON, or else
    /// text. May be repeated.
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    template_var: Vec<(String, Value)>,
}

impl TemplateFlags {
    pub fn variables(&self) -> Map<String, Value> {
        self.template_var.iter().cloned().collect()
    }
}

fn variable(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    // As text, Python's `False` would count as true.
    let value = match value {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        _ => value.parse().unwrap_or_else(|_| value.into()),
    };
    Ok((key.to_owned(), value))
}
