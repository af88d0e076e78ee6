//! `rotary merge`

use std::path::PathBuf;

use rotary_lm::{Error, FloatType, Pretrained, Ranks, Result, WeightType};

use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// A new or empty folder for the model.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// f32, bf16 or f16 [default: f32 with an adapter, and the model's own type without].
    #[arg(long, value_name = "DTYPE")]
    save_dtype: Option<FloatType>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(mut self, terminal: &Terminal) -> Result<()> {
        let dtype = self.model.dtype;
        if dtype.is_quantized() {
            return Err(Error::Invalid(format!(
                "merge writes floats, so --dtype {dtype} would only lose precision; leave it out"
            )));
        }
        // The result is made from the file's own weights, however they might be held.
        self.model.dtype = WeightType::Auto;
        let options = self.model.options()?;
        let device = self.model.machine.open(&Ranks::alone(), terminal)?;
        let model = Pretrained::load(&options, &device, terminal)?;
        process::gracefully(|| model.save(&self.out, self.save_dtype))?;
        let out = self.out.display().to_string();
        if self.json {
            terminal.print_json(&serde_json::json!({ "out": out }))
        } else {
            terminal.print_escaped(&format!("wrote {out}\n"))
        }
        Ok(())
    }
}
