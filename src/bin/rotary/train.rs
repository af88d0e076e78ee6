//! `rotary train`

use std::path::PathBuf;

use rotary_lm::{Result, Start, TrainConfig, Training};
use serde_json::{Map, json};

use crate::model_flags::{MachineFlags, RopeFlags, TemplateFlags};
use crate::terminal::Terminal;
use crate::training_flags::TrainingFlags;

const DEFAULT_CONFIG: &str = "tiny";

#[derive(clap::Args)]
pub struct Flags {
    /// A TOML file that describes the model, or a stock config: tiny or small. Flags override it.
    #[arg(long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    /// bytes; bpe:N to learn N tokens from the data; or a folder or hub name to take a tokenizer
    /// from.
    #[arg(long)]
    tokenizer: Option<String>,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    training: TrainingFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut config = TrainConfig::open(&self.config)?;
        config.rope = self.rope.changes().or(config.rope);
        let choice = &mut config.tokenizer;
        if let Some(name) = self.tokenizer {
            choice.bpe = name.strip_prefix("bpe:").and_then(|size| size.parse().ok());
            choice.from = (choice.bpe.is_none() && name != "bytes").then(|| name.into());
        }
        choice.template_variables.extend(self.template.variables());
        choice.chat_template = self.template.chat_template.or(choice.chat_template.take());
        let job = self.training.job(Start::Scratch, config, None);
        self.training
            .run(job, &self.machine, |_| Ok(None), terminal)
    }
}

/// The help's defaults are those of a run with no config, but `train` always has one. This makes
/// each flag that the default config sets state that config's value.
pub fn with_config_defaults(mut command: clap::Command) -> clap::Command {
    let stock = TrainConfig::open(DEFAULT_CONFIG).unwrap_or_default();
    let plain = json!(Training::default());
    let mut values = Map::new();
    for (key, value) in json!(stock.training).as_object().into_iter().flatten() {
        if *value != plain[key] {
            values.insert(key.clone(), value.clone());
        }
    }
    if values.contains_key("steps") {
        command = command.mut_arg("epochs", |flag| {
            flag.help("Passes over the data, in place of the config's steps")
        });
    }
    for (key, value) in values {
        let Some(flag) = command.get_arguments().find(|flag| flag.get_id() == &key) else {
            continue;
        };
        let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        let meaning = help.split(" [default").next().unwrap_or_default();
        let value = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        let help =
            format!("{meaning} [default: the config's, which in {DEFAULT_CONFIG} is {value}]");
        command = command.mut_arg(key, |flag| flag.help(help).long_help(None));
    }
    command
}
