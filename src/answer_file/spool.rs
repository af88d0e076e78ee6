//! The rows of the input, checked and tokenized, in a nameless file.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Deserializer, Map, Value};
use sha2::{Digest, Sha256};

use super::training_record::conversation_fields;
use crate::data::{DataFiles, Purpose, Reading, TypedCell, unnamed_column};
use crate::error::{At, Result, ensure};
use crate::generate::AnswerOptions;
use crate::pretrained::Pretrained;
use crate::report::Spreadsheet;
use crate::watcher::Watcher;

/// With the answers' own, they fit in a workbook.
const MOST_COLUMNS: usize = 16_000;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Row {
    /// A blank prompt has none.
    pub(super) tokens: Vec<u32>,
    pub(super) choices: Vec<String>,
    pub(super) fields: Map<String, Value>,
    pub(super) typed: BTreeMap<String, TypedCell>,
    /// The prompt as a record of `messages`. It is kept only for JSON Lines.
    pub(super) conversation: Map<String, Value>,
}

pub(super) struct Spool {
    file: File,
    pub(super) len: usize,
    /// The keys of all rows, in the order of their first use.
    pub(super) columns: Vec<String>,
    /// Of the tokens and the choices. Other cells may change between an interruption and the next call.
    pub(super) hash: String,
}

impl Spool {
    /// `spreadsheet` is the kind of the output, unless that is JSON Lines. The file goes in `folder`.
    pub(super) fn new(
        model: &Pretrained,
        prompts: &Path,
        options: &AnswerOptions,
        spreadsheet: Option<Spreadsheet>,
        folder: &Path,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let files = DataFiles::find_split(prompts, Purpose::Test, &options.data_options, watcher)?;
        let file = tempfile::tempfile_in(folder).at(folder)?;
        let mut writer = BufWriter::new(&file);
        let mut hasher = Sha256::new();
        let mut len = 0;
        // Whether each column has any content.
        let mut columns = Map::new();
        let reading = Reading {
            raw: options.raw,
            ..Reading::default()
        };
        model.each_prompt(
            &files,
            &reading,
            &options.data_options,
            watcher,
            &mut |prompt| {
                let mut row = Row {
                    tokens: prompt.tokens,
                    choices: prompt.choices,
                    fields: prompt.fields,
                    typed: prompt.typed,
                    conversation: Map::new(),
                };
                // A line of a plain text file has no fields.
                if row.fields.is_empty() {
                    row.fields.insert("prompt".to_owned(), prompt.text.into());
                }
                len += 1;
                match spreadsheet {
                    Some(kind) => {
                        let texts = Vec::from_iter(
                            row.fields
                                .values()
                                .map(|value| super::output::cell(value).text),
                        );
                        let rows = options.samples.unwrap_or(1).saturating_mul(len);
                        kind.check_room(rows, texts.iter().map(String::as_str))?;
                        for (name, value) in &row.fields {
                            let is_used =
                                columns.get(name) == Some(&Value::Bool(true)) || value != "";
                            columns.insert(name.clone(), is_used.into());
                        }
                        ensure!(
                            columns.len() <= MOST_COLUMNS,
                            "there are over {MOST_COLUMNS} columns; write .jsonl"
                        );
                    }
                    None => row.conversation = conversation_fields(&prompt.conversation),
                }
                hasher.update(serde_json::json!([row.tokens, row.choices]).to_string());
                serde_json::to_writer(&mut writer, &row)
                    .map_err(io::Error::from)
                    .at(folder)
            },
        )?;
        writer.flush().at(folder)?;
        drop(writer);

        // A table that starts in column C has two empty columns without names.
        let unnamed: HashSet<String> = (0..columns.len()).map(unnamed_column).collect();
        columns.retain(|name, is_used| *is_used == true || !unnamed.contains(name));
        Ok(Self {
            file,
            len,
            columns: columns.keys().cloned().collect(),
            hash: format!("{:x}", hasher.finalize()),
        })
    }

    /// Only one such iterator can be in use at a time.
    pub(super) fn rows(&self) -> io::Result<impl Iterator<Item = io::Result<Row>>> {
        (&self.file).rewind()?;
        let rows = Deserializer::from_reader(BufReader::new(&self.file)).into_iter();
        Ok(rows.map(|row| Ok(row?)))
    }
}
