//! `generation_config.json`: end tokens and the model's own sampling defaults.

use std::path::Path;

use crate::error::Result;
use crate::files;
use crate::json::Fields;

pub(super) const NAME: &str = "generation_config.json";

#[derive(Clone, Debug, Default)]
pub(crate) struct GenerationFile {
    fields: Fields,
    pub(crate) end_tokens: Vec<u32>,
    /// Whether the model asks for sampling. Without it, decoding is greedy whatever the
    /// temperature.
    pub(crate) sample: bool,
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repeat_penalty: Option<f64>,
    pub(crate) max_tokens: Option<usize>,
}

impl GenerationFile {
    /// Reads the file if there is one. The end tokens of `config.json` count too.
    pub(crate) fn read(folder: &Path, config: &Fields) -> Result<Self> {
        let path = folder.join(NAME);
        let mut file =
            Self::parse(Fields::read_if_present(&path)?).map_err(|error| error.in_file(&path))?;
        file.add_end_tokens(
            config
                .ids("eos_token_id")
                .map_err(|error| error.in_file(&folder.join("config.json")))?,
        );
        Ok(file)
    }

    fn parse(fields: Fields) -> Result<Self> {
        Ok(Self {
            end_tokens: fields.ids("eos_token_id")?,
            sample: fields.flag("do_sample")?.unwrap_or(false),
            temperature: fields.number("temperature")?,
            top_k: fields.count("top_k")?,
            top_p: fields.number("top_p")?,
            min_p: fields.number("min_p")?,
            repeat_penalty: fields.number("repetition_penalty")?,
            max_tokens: fields.count("max_new_tokens")?,
            fields,
        })
    }

    pub(crate) fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            if !self.end_tokens.contains(&id) {
                self.end_tokens.push(id);
            }
        }
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let mut fields = self.fields.clone();
        // With this mark, transformers may take its settings from `config.json` instead.
        fields.0.shift_remove("_from_model_config");
        match self.end_tokens[..] {
            [] => {}
            [only] => fields.set("eos_token_id", only),
            _ => fields.set("eos_token_id", self.end_tokens.clone()),
        }
        files::write_json(&folder.join(NAME), &fields.0)
    }
}
