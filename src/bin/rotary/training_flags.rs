//! The flags that `train` and `finetune` share, and running the job that they describe.

use std::path::PathBuf;
use std::time::Duration;

use jiff::SignedDuration;
use rotary_lm::burn::tensor::Device;
use rotary_lm::{
    Diagnostic, Ending, Export, FloatType, Pretrained, Ranks, Result, Schedule, Start, TrainConfig,
    TrainJob, TrainReport, Training,
};

use crate::choice_flags::ChoiceFlags;
use crate::data_flags::DataFlags;
use crate::model_flags::{MachineFlags, ModelFlags};
use crate::terminal::Terminal;
use crate::{next_steps, process};

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainingFlags {
    /// Plain text, JSON Lines, JSON, CSV, .xlsx or Parquet; a folder of them, perhaps split into train,
    /// valid and test; or hf:OWNER/NAME[/SUBSET][:SPLIT] on the hub.
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// Data to validate on, in place of a share of --data.
    #[arg(long, value_name = "PATH")]
    valid: Option<PathBuf>,
    /// The run's folder. The result ends up at its top level.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Go on from --out if it holds a run, and start one if not.
    #[arg(long)]
    resume: bool,
    /// Show an example with its targets, and the time, memory and disk needed, without training.
    #[arg(long)]
    dry_run: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// Optimizer steps, through as many epochs as they need.
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the data [default: 2 (for dpo or prompts alone 1), or up to 10 for little data].
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// Sequences, or prompts to sample from, that go through the model at once [default: 2].
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Gradient accumulation: batches per step [default: 1].
    #[arg(long, value_name = "N")]
    grad_accum: Option<usize>,
    /// The most tokens in a packed sequence [default: records stay whole, up to the model's length; text fills
    /// sequences of 512, of a [model]'s length, or of the new length under --rope-scaling].
    #[arg(long, value_name = "TOKENS")]
    seq_len: Option<usize>,
    /// Train without the records that are longer than --seq-len or than the model allows.
    #[arg(long)]
    skip_long: bool,
    /// The peak learning rate [default: 5e-4 for LoRA (2e-3 on labels), 5e-5 for --full, 1e-3 from scratch; a tenth
    /// of that for dpo, and a fifth for grpo].
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// cosine (the default), linear or constant.
    #[arg(long)]
    schedule: Option<Schedule>,
    /// Steps over which the rate rises [default: a tenth of the run, up to 100].
    #[arg(long, value_name = "N")]
    warmup_steps: Option<usize>,
    /// AdamW's decay, on matrices only [default: 0].
    #[arg(long, value_name = "F")]
    weight_decay: Option<f64>,
    /// The largest norm of all gradients together; 0 for no clipping [default: 1].
    #[arg(long, value_name = "F")]
    clip_norm: Option<f64>,
    /// The share of the data to hold out; 0 for no validation [default: 0.05, or up to 0.2 where that gives
    /// a score 100 records].
    #[arg(long, value_name = "F")]
    valid_fraction: Option<f64>,
    /// Steps between validations; 0 for only at the end [default: a tenth of the run].
    #[arg(long, value_name = "N")]
    eval_every: Option<usize>,
    /// Steps between saves, beside those by the clock.
    #[arg(long, value_name = "N")]
    save_every: Option<usize>,
    /// Time between saves [default: 10m].
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    save_interval: Option<f64>,
    /// Do not pack examples together: give each a sequence of its own.
    #[arg(long)]
    no_pack: bool,
    /// Gradient checkpointing: compute each block again in the backward pass, for far less memory and
    /// a third more time.
    #[arg(long)]
    recompute: bool,
    /// Decides the random weights, the validation split and the data's order [default: 0].
    #[arg(long)]
    seed: Option<u64>,
    /// The result's type: f32 (the default), bf16 or f16.
    #[arg(long, value_name = "DTYPE")]
    save_dtype: Option<FloatType>,
    /// Which weights become the result: last, best by validation loss, or auto, which is the best
    /// if the validation data can tell it from the last [default: auto].
    #[arg(long, value_name = "WHICH")]
    export: Option<Export>,
    /// End within this time, with the result saved: seconds, or as in 45m or 7h30m.
    #[arg(long, value_name = "TIME", value_parser = seconds)]
    max_time: Option<f64>,
    /// Refuse a run that needs more than this, as in 800M or 6G [default: the free memory].
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    max_memory: Option<u64>,
    /// Do not end by scoring the answers to the held-out records.
    #[arg(long)]
    no_evaluate: bool,
    /// Run as one process, whatever the variables of mpirun or Slurm say.
    #[arg(long)]
    alone: bool,
    #[command(flatten)]
    reading: DataFlags,
    #[command(flatten)]
    choices: ChoiceFlags,
}

fn seconds(text: &str) -> Result<f64, String> {
    let with_units = text.parse().map(|time: SignedDuration| time.as_secs_f64());
    match text.parse().or(with_units) {
        Ok(seconds) if (0.0..f64::INFINITY).contains(&seconds) => Ok(seconds),
        _ => Err("expected seconds, or a time such as 90s, 45m or 7h30m".into()),
    }
}

fn bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|&name| name == unit.to_uppercase().trim_end_matches(['I', 'B']));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => {
            Ok((number * 1024_f64.powi(power as i32)) as u64)
        }
        _ => Err("expected a size such as 800M or 6G".into()),
    }
}

impl TrainingFlags {
    fn apply(&self, settings: &mut Training) {
        if self.steps.is_some() || self.epochs.is_some() {
            settings.steps = self.steps;
            settings.epochs = self.epochs;
            // A file's warm-up was meant for the file's number of steps. A run that is made longer
            // keeps its own.
            let constant = self.schedule.unwrap_or(settings.schedule) == Schedule::Constant;
            let extends = constant && self.resume && self.out.join("run.json").exists();
            settings.warmup_steps = settings
                .warmup_steps
                .filter(|&warmup| !extends && self.steps.is_some_and(|steps| warmup <= steps / 10));
        }
        macro_rules! override_with_flags {
            ($($name:ident),*) => { $(if let Some(value) = self.$name { settings.$name = value.into(); })* };
        }
        override_with_flags!(batch_size, grad_accum, seq_len, seed);
        override_with_flags!(lr, schedule, warmup_steps, weight_decay, clip_norm);
        override_with_flags!(valid_fraction, eval_every, save_every, save_interval);
        override_with_flags!(save_dtype, export, max_time, max_memory);
        settings.skip_long |= self.skip_long;
        settings.pack &= !self.no_pack;
        settings.recompute |= self.recompute;
    }

    pub fn job(&self, start: Start, config: TrainConfig, model: Option<&ModelFlags>) -> TrainJob {
        let mut job = TrainJob::new(start, &self.data, &self.out);
        job.config = config;
        job.valid.clone_from(&self.valid);
        job.data_options = self.reading.options(model);
        self.choices.apply(&mut job.data_options.format);
        job.evaluate = !self.no_evaluate;
        job.resume = self.resume;
        self.apply(&mut job.config.training);
        job
    }

    fn report(&self, job: &TrainJob, report: &TrainReport, terminal: &Terminal) {
        terminal.report(report, self.json);
        let is_finetune = !matches!(job.start, Start::Scratch);
        if is_finetune && !self.json && report.ending == Ending::Finished {
            terminal.print_escaped(&next_steps::after_finetune(job, report));
        }
        if !self.json && report.ending != Ending::Finished {
            terminal.print("the same command with --resume goes on\n");
        }
    }

    /// `teacher` loads any teacher, once the device is open.
    pub fn run(
        &self,
        mut job: TrainJob,
        machine: &MachineFlags,
        teacher: impl FnOnce(&Device) -> Result<Option<Pretrained>>,
        terminal: &Terminal,
    ) -> Result<()> {
        if let Some(compute) = machine.compute {
            job.config.training.compute = compute;
        }
        let ranks = if self.alone {
            Ranks::alone()
        } else {
            Ranks::join()?
        };
        process::keep_freed_memory();
        let first = ranks.rank() == 0;
        terminal.quiet.set(!first);
        let result = process::without_panics(|| {
            let device = machine.open(&ranks, terminal)?;
            job.teacher = teacher(&device)?;
            if self.dry_run && first {
                terminal.report(&job.dry_run(&device, terminal)?, self.json);
            } else if !self.dry_run {
                let report = process::gracefully(|| job.run_among(&ranks, &device, terminal))?;
                if first {
                    self.report(&job, &report, terminal);
                }
            }
            Ok(())
        });
        if let Some(error) = result.as_ref().err().filter(|_| ranks.size() > 1) {
            // Where every rank fails alike, the first speaks for all and ends the job during this
            // wait.
            std::thread::sleep(Duration::from_millis(if first { 0 } else { 1500 }));
            let rank = Diagnostic::from(format!("rank {}: ", ranks.rank()));
            terminal.error(&rank.and(error.diagnostic()));
            ranks.abort(1);
        }
        result
    }
}
