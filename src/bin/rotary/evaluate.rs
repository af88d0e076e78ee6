//! `rotary evaluate`

use std::path::{Path, PathBuf};

use clap::{ArgAction, Command};
use rotary_lm::eval::{Check, Comparison, EvaluateConfig, Evaluation};
use rotary_lm::{Pretrained, Result, Watcher};

use crate::choice_flags::ChoiceFlags;
use crate::data_flags::DataFlags;
use crate::model_flags::ModelFlags;
use crate::terminal::{Terminal, invalid};

#[derive(clap::Args)]
pub struct Flags {
    /// Records with their answers: a file, or the test split of a folder or of hf:OWNER/NAME. Those
    /// that the model was trained on are left out [default: the records that the run held out].
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// When an answer is right: exact, number (its last number is the expected one), contains,
    /// regex:PATTERN, json, or command:PROGRAM, which reads JSON lines and prints scores [default: exact].
    #[arg(long)]
    check: Option<Check>,
    /// Make each answer JSON that fits the schema in this file.
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Write every wrong answer to this .csv or .xlsx file.
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The most tokens of an answer [default: twice those of the expected answer and its reasoning,
    /// or 64 if that is more].
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Stop after this many records.
    #[arg(long, value_name = "N")]
    max_records: Option<usize>,
    /// How many records to answer together.
    #[arg(long, value_name = "N", default_value_t = EvaluateConfig::new().batch_size)]
    batch_size: usize,
    /// Score the records that the model was trained on too.
    #[arg(long)]
    include_trained: bool,
    /// Do not answer without the adapter too.
    #[arg(long)]
    no_base: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: DataFlags,
    #[command(flatten)]
    choices: ChoiceFlags,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn with_many_adapters(command: Command) -> Command {
    command.mut_arg("adapter", |flag| {
        flag.action(ArgAction::Append)
            .help("A PEFT LoRA adapter: a folder or a hub name. Several are compared in one table")
    })
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let data = self.data()?;
        if let Some(out) = &self.out {
            if self.model.adapter.len() > 1 {
                return Err(invalid(
                    "--out lists the misses of one adapter; leave out the others",
                ));
            }
            if same_file::is_same_file(out, data).unwrap_or(false) {
                return Err(invalid("--out is the data; choose another name"));
            }
            Evaluation::check_misses_path(out)?;
        }
        let mut options = self.reading.options(Some(&self.model));
        self.choices.apply(&mut options.format);
        let config = EvaluateConfig::new()
            .with_max_tokens(self.max_tokens)
            .with_max_records(self.max_records)
            .with_batch_size(self.batch_size)
            .with_include_trained(Some(self.include_trained))
            .with_base(!self.no_base)
            .with_check(self.check.clone())
            .with_json_schema(self.json_schema.clone())
            .with_data_options(options);
        let model = self.model.load_for_generation(terminal)?;
        if self.model.adapter.len() > 1 {
            return self.compare(model, data, &config, terminal);
        }
        let evaluation = model.evaluate(data, &config, terminal)?;
        terminal.report(&evaluation, self.json);
        if let Some(out) = &self.out {
            evaluation.write_misses(out)?;
            let count = evaluation.misses.len();
            terminal.note(&format!("wrote {count} misses to {}", out.display()));
        }
        Ok(())
    }

    /// `--data`, or else the folder of the run that is evaluated.
    fn data(&self) -> Result<&Path> {
        let result = self.model.adapter.first().or(self.model.model.as_ref());
        let run = result.filter(|folder| folder.join("run.json").is_file());
        let data = self.data.as_ref().or(run).map(PathBuf::as_path);
        data.ok_or_else(|| {
            let name = result.map(|path| path.display().to_string()).unwrap_or_default();
            invalid(format!("{name} is not the folder of a training run, so name the records to score with --data"))
        })
    }

    /// `first` has the first adapter.
    fn compare(
        &self,
        first: Pretrained,
        data: &Path,
        config: &EvaluateConfig,
        terminal: &Terminal,
    ) -> Result<()> {
        let mut options = self.model.options()?.for_generation();
        let mut models = vec![first];
        for adapter in &self.model.adapter[1..] {
            options.adapter = Some(self.model.source(adapter));
            models.push(models[0].load_sharing(&options, terminal)?);
        }
        let names = Vec::from_iter(self.model.adapter.iter().map(|path| path.to_string_lossy()));
        let named = Vec::from_iter(names.iter().map(AsRef::as_ref).zip(&models));
        terminal.report(&Comparison::of(&named, data, config, terminal)?, self.json);
        Ok(())
    }
}
