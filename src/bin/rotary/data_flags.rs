//! The flags that say how to read data.

use std::collections::BTreeMap;

use rotary_lm::{DataOptions, Encoding};

use crate::model_flags::ModelFlags;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Data (a trained model remembers its columns, formats and system turn)"
)]
pub struct DataFlags {
    /// Your own names, as in prompt=Request,completion=SQL. The keys are prompt, completion, system,
    /// chosen, rejected, text, messages, tools and choices.
    #[arg(long, value_name = "KEY=COLUMN,..", value_parser = columns)]
    columns: Option<BTreeMap<String, String>>,
    /// Build the prompt from columns, as in 'Table: {Table}\nQuestion: {Request}'.
    #[arg(long, value_name = "FORMAT", allow_hyphen_values = true)]
    prompt_format: Option<String>,
    /// Build the answer from columns, as in '{"item": "{Item}", "count": {Count}}'. JSON stays valid.
    #[arg(long, value_name = "FORMAT", allow_hyphen_values = true)]
    completion_format: Option<String>,
    /// The system turn of every conversation that has none.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The encoding of data that has no byte-order mark, such as cp1252, utf-16le or shift_jis.
    #[arg(long, value_name = "NAME", default_value_t)]
    encoding: Encoding,
    /// The sheet to read of a workbook that has several with data.
    #[arg(long, value_name = "NAME")]
    sheet: Option<String>,
    /// Read a quoted CSV cell as one cell even if its lines look like rows.
    #[arg(long)]
    trust_quotes: bool,
}

/// A comma separates two entries only where an `=` follows, so a column's name may hold one.
fn columns(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut entries: Vec<(String, String)> = Vec::new();
    for part in text.trim_end_matches([',', ' ']).split(',') {
        match (part.split_once('='), entries.last_mut()) {
            (Some((key, column)), _) => entries.push((key.trim().to_lowercase(), column.into())),
            (None, Some((_, column))) => *column += &format!(",{part}"),
            (None, None) => return Err("expected KEY=COLUMN, as in prompt=Request".to_owned()),
        }
    }
    let mut columns = BTreeMap::new();
    for (key, column) in entries {
        if columns.insert(key.clone(), column).is_some() {
            return Err(format!(
                "{key} is given twice; --prompt-format joins columns"
            ));
        }
    }
    Ok(columns)
}

impl DataFlags {
    /// `--offline` and `--refresh` are among the model's flags, and hold for data too.
    pub fn options(&self, model: Option<&ModelFlags>) -> DataOptions {
        let mut options = DataOptions::default().with_encoding(self.encoding);
        options.format.columns = self.columns.clone().unwrap_or_default();
        options.format.prompt = self.prompt_format.clone();
        options.format.completion = self.completion_format.clone();
        options.format.system = self.system.clone();
        options.sheet.clone_from(&self.sheet);
        options.trust_quotes = self.trust_quotes;
        options.offline = model.is_some_and(|flags| flags.offline);
        options.refresh = model.is_some_and(|flags| flags.refresh);
        options
    }
}
