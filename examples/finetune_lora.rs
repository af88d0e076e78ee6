//! Teaches SmolLM2-135M-Instruct to answer like a ship's captain, and asks it something new before
//! and after.

use rotary_lm::{Backend, GenerateConfig, LoadOptions, Pretrained, Start, TrainJob};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/captain.jsonl");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Backend::Auto.open()?.device;
    let out = tempfile::tempdir()?;
    let ask = |options: &LoadOptions| -> rotary_lm::Result<String> {
        let model = Pretrained::load(options, &device, &())?;
        let prompt = model.prompt("Why is the sea salty?", None)?;
        let config = GenerateConfig::new().with_max_tokens(60);
        Ok(model
            .generate(&[prompt], &config, &mut |_, _| {}, &())?
            .remove(0)
            .text)
    };
    let base = LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
    println!("Before: {}\n\nTraining takes a few minutes.", ask(&base)?);

    print!(
        "{}",
        TrainJob::new(Start::Lora(base.clone()), DATA, out.path()).run(&device, &())?
    );
    println!("\nAfter: {}", ask(&base.with_adapter(out.path()))?);
    Ok(())
}
