//! The flags that `generate` and `chat` share.

use std::path::PathBuf;

use clap::Args;
use rotary_lm::{GenerateConfig, JsonSchema, Pretrained, Result, SamplingOptions, SchemaCompiler};

#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own, and otherwise greedy)")]
pub struct SamplingFlags {
    /// The most new tokens [default: 256].
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 is greedy. It is 1 if only --top-k, --top-p or --min-p is given.
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Keep the K likeliest tokens; 0 keeps all.
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens that have probability P together.
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Drop tokens less likely than P times the likeliest.
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Above 1, make tokens that have appeared less likely.
    #[arg(long, value_name = "F")]
    repeat_penalty: Option<f64>,
    /// Make sampling repeatable [default: a new seed each time].
    #[arg(long)]
    seed: Option<u64>,
    /// End before this text. May be repeated.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the model's end token.
    #[arg(long)]
    ignore_eos: bool,
    /// Make each answer JSON that fits the schema in this file.
    #[arg(long, value_name = "FILE", conflicts_with = "ignore_eos")]
    pub json_schema: Option<PathBuf>,
}

impl SamplingFlags {
    pub fn schema(&self, model: &Pretrained) -> Result<Option<JsonSchema>> {
        match &self.json_schema {
            Some(path) => SchemaCompiler::new(model)?.compile_file(path).map(Some),
            None => Ok(None),
        }
    }

    pub fn config(&self, model: &Pretrained) -> GenerateConfig {
        model.generate_config(&self.options(), self.json_schema.is_some())
    }

    pub fn options(&self) -> SamplingOptions {
        let mut options = SamplingOptions::default();
        options.max_tokens = self.max_tokens;
        options.temperature = self.temperature;
        options.top_k = self.top_k;
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repeat_penalty = self.repeat_penalty;
        options.seed = self.seed;
        options.stop.clone_from(&self.stop);
        options.ignore_eos = self.ignore_eos;
        options
    }
}
