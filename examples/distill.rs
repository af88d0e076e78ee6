//! SmolLM2-135M-Instruct learns from SmolLM2-360M-Instruct, by matching that model's whole distribution
//! over each next token.
//!
//! The two must share a tokenizer. The teacher is a download of 720 MB.

use rotary_lm::{
    Backend, LoadOptions, ObjectiveKind, Pretrained, Start, StepMetrics, TrainJob, Watcher,
};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/captain.jsonl");
const STUDENT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const TEACHER: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

struct Printer;

impl Watcher for Printer {
    fn metrics(&self, metrics: &StepMetrics) {
        if let Some(divergence) = metrics.valid_loss {
            let step = metrics.step;
            println!("step {step}: {divergence:.3} nats from the teacher on held-out tokens");
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Backend::Auto.open()?.device;
    let out = tempfile::tempdir()?;
    let mut job = TrainJob::new(Start::Lora(LoadOptions::new(STUDENT)), DATA, out.path());
    job.teacher = Some(Pretrained::load(&LoadOptions::new(TEACHER), &device, &())?);
    let settings = &mut job.config.training;
    settings.objective = ObjectiveKind::Distill;
    settings.steps = Some(16);
    settings.pack = false;
    settings.valid_fraction = Some(0.2);
    settings.eval_every = Some(4);
    job.run(&device, &Printer)?;
    Ok(())
}
