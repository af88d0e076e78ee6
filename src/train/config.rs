//! Training configs as TOML files, and the stock ones that are built in.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use super::Training;
use crate::error::{Error, Result, Setting, diagnostic, ensure, excerpt, invalid};
use crate::files;
use crate::model::{DecoderConfig, RopeOverride};
use crate::nn::{LoraConfig, MultiHeadAttentionConfig};

const VERSION: i64 = 1;
const STOCK: [(&str, &str); 4] = [
    ("tiny", include_str!("../../configs/tiny.toml")),
    ("small", include_str!("../../configs/small.toml")),
    ("lora", include_str!("../../configs/lora.toml")),
    (
        "long-context",
        include_str!("../../configs/long-context.toml"),
    ),
];

/// Everything that a TOML config can say. Each field is one of its sections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TrainConfig {
    /// The model to make, for a run from scratch.
    pub model: Option<ModelShape>,
    /// Its tokenizer.
    pub tokenizer: TokenizerChoice,
    /// Changes to RoPE, where the load options make none.
    pub rope: RopeOverride,
    /// The adapter to make, for a LoRA run.
    pub lora: LoraConfig,
    /// The loop.
    pub training: Training,
}

/// The sizes of a new LLaMA model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelShape {
    /// The number of blocks.
    pub layers: usize,
    /// The size of the residual stream.
    pub width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads, if fewer.
    pub key_heads: Option<usize>,
    /// The inner size of the SwiGLU network, if not three times the width.
    pub feed_forward_width: Option<usize>,
    /// Whether the head is the embedding. It is, unless this says otherwise.
    pub tied: Option<bool>,
    /// The standard deviation of the random weights, if not 0.02.
    pub init_std: Option<f64>,
    /// The tokens in a packed sequence, where `seq_len` is not set, and so the model's length. It
    /// is 512 if not given. A longer pair or chat stays whole, and lengthens the model.
    pub length: Option<usize>,
}

/// The tokenizer of a new model. With neither field set, it has one token per byte.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TokenizerChoice {
    /// Learns BPE with this many tokens from the first 32 MiB of the data.
    pub bpe: Option<usize>,
    /// Takes the tokenizer of this folder, file or hub model.
    pub from: Option<PathBuf>,
    /// `plain`, `chatml` or a Jinja file, for data with conversations.
    pub chat_template: Option<PathBuf>,
    /// Defaults for the template's variables.
    pub template_variables: serde_json::Map<String, serde_json::Value>,
}

impl ModelShape {
    /// A tied model with a feed-forward width of three times `width`.
    pub fn new(layers: usize, width: usize, heads: usize) -> Self {
        Self {
            layers,
            width,
            heads,
            key_heads: None,
            feed_forward_width: None,
            tied: None,
            init_std: None,
            length: None,
        }
    }

    pub(super) fn decoder(&self, vocab_size: usize, max_length: usize) -> DecoderConfig {
        let attention =
            MultiHeadAttentionConfig::new(self.width, self.heads).with_key_heads(self.key_heads);
        let inner = self
            .feed_forward_width
            .unwrap_or(self.width.saturating_mul(3));
        let plain = DecoderConfig::new(vocab_size, self.layers, inner, attention)
            .with_max_length(max_length);
        DecoderConfig {
            tied: self.tied.unwrap_or(plain.tied),
            init_std: self.init_std.unwrap_or(plain.init_std),
            ..plain
        }
    }
}

impl TrainConfig {
    /// Reads a TOML file, or takes a stock config by name: `tiny`, `small`, `lora` or
    /// `long-context`.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let path = name.as_ref();
        let text = match STOCK.iter().find(|(stock, _)| path == Path::new(stock)) {
            Some((_, text)) if !path.is_file() => (*text).to_owned(),
            _ if path.exists() => files::read_text(path)?,
            _ => {
                let names = STOCK.map(|(name, _)| name).join(", ");
                let message = format!("no such file; the stock configs are {names}");
                return Err(Error::file(path, message));
            }
        };
        Self::parse(&text).map_err(|error| error.in_file(path))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut table = lowercased(text.parse().map_err(|error| invalid!("{error}"))?)?;
        let version = table.remove("version").unwrap_or(VERSION.into());
        ensure!(
            version == VERSION.into(),
            "this is a version {version} config, but this release reads version {VERSION}"
        );
        check_keys(&table, text)?;
        let config: Self = table
            .try_into()
            .map_err(|error| invalid!("{}", error.to_string().trim().replace('\n', " ")))?;
        config.training.check()?;
        Ok(config)
    }
}

fn lowercased(table: Table) -> Result<Table> {
    let mut lower = Table::new();
    for (key, value) in table {
        let value = match value {
            Value::Table(inner) => Value::Table(lowercased(inner)?),
            other => other,
        };
        let earlier = lower.insert(key.to_lowercase().replace('-', "_"), value);
        ensure!(earlier.is_none(), "the key {key:?} is given twice");
    }
    Ok(lower)
}

/// The keys at the top level, whose section is empty, and then each section's own.
fn keys_of(config: &serde_json::Value) -> Vec<(String, String)> {
    let mut top = Vec::new();
    let mut inner = Vec::new();
    for (section, value) in config.as_object().into_iter().flatten() {
        top.push((String::new(), section.clone()));
        for (key, _) in value.as_object().into_iter().flatten() {
            inner.push((section.clone(), key.clone()));
        }
    }
    [top, inner].concat()
}

/// Refuses the first unknown key, and suggests the nearest known one from any section.
fn check_keys(table: &Table, text: &str) -> Result<()> {
    let example = serde_json::json!(TrainConfig {
        model: Some(ModelShape::new(1, 1, 1)),
        ..Default::default()
    });
    let known = keys_of(&example);
    let given = keys_of(&serde_json::json!(table));
    let Some((section, key)) = given.iter().find(|key| !known.contains(key)) else {
        return Ok(());
    };
    let key = excerpt(key);
    let initials: String = key
        .split('_')
        .filter_map(|word| word.chars().next())
        .collect();
    let closeness = |(other_section, other): &(String, String)| {
        let likeness = if *other == initials {
            0.99
        } else {
            strsim::jaro_winkler(&key, other)
        };
        likeness + if other_section == section { 0.005 } else { 0.0 }
    };
    let nearest = match known
        .iter()
        .max_by(|a, b| closeness(a).total_cmp(&closeness(b)))
    {
        Some((home, name)) if !home.is_empty() => format!("`{name}` in [{home}]"),
        nearest => format!("[{}]", nearest.map_or("training", |(_, name)| name)),
    };
    let suggestion = if key == "dtype" {
        diagnostic!("{}, which is set outside the config"; Setting::WeightType)
    } else if key == "teacher" {
        diagnostic!("{}, which is set outside the config"; Setting::Teacher)
    } else {
        nearest.into()
    };
    let starts_with_key = |line: &str| {
        line.trim_start_matches([' ', '\t', '['])
            .to_lowercase()
            .replace('-', "_")
            .starts_with(&key)
    };
    let line = text
        .lines()
        .position(starts_with_key)
        .map_or(String::new(), |index| format!("line {}: ", index + 1));
    let place = if section.is_empty() {
        String::new()
    } else {
        format!(" in [{section}]")
    };
    Err(invalid!(
        "{line}unknown key `{key}`{place}; did you mean {}?"; suggestion
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stock_configs_open_and_tiny_is_tiny() {
        let configs = STOCK.map(|(name, _)| TrainConfig::open(name).unwrap());
        assert!(
            configs[0]
                .model
                .as_ref()
                .unwrap()
                .decoder(257, 64)
                .parameters()
                < 900_000
        );
    }

    #[test]
    fn an_unknown_key_suggests_the_nearest() {
        for (text, expected) in [
            (
                "[training]\nbatchsize = 2",
                "line 2: unknown key `batchsize` in [training]; did you mean `batch_size` in [training]?",
            ),
            (
                "[training]\nlearning_rate = 1",
                "did you mean `lr` in [training]?",
            ),
            ("steps = 3", "did you mean `steps` in [training]?"),
            ("[modle]\nlayers = 2", "did you mean [model]?"),
            ("[training]\ndtype = \"q4\"", "`weight_type`"),
            ("version = 2", "version 2"),
            ("[training]\nsteps = \"many\"", "training.steps"),
        ] {
            let message = TrainConfig::parse(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
        assert_eq!(
            TrainConfig::parse("[Training]\nBatch-Size = 7")
                .unwrap()
                .training
                .batch_size,
            7
        );
    }
}
