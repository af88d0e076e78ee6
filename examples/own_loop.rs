//! LoRA on SmolLM2-135M-Instruct in a plain Burn loop: it learns to answer like a ship's captain.

use std::time::{Duration, Instant};

use rotary_lm::burn::optim::{AdamWConfig, GradientsParams};
use rotary_lm::{
    Backend, BatchConfig, GenerateConfig, LoadOptions, LoraConfig, Pretrained, Record,
};

/// Optional. It reuses the buffers that every layer frees, where the system's faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/data/captain.jsonl");
const EPOCHS: u64 = 3;
const LEARNING_RATE: f64 = 5e-4;
/// A slow device stops early.
const TIME_LIMIT: Duration = Duration::from_secs(150);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Backend::Auto.open()?.device.autodiff();
    let options = LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
    let model = Pretrained::load(&options, &device, &())?;

    let records = Record::read_all(DATA)?;
    let mut batches = Vec::new();
    for epoch in 0..EPOCHS {
        let config = BatchConfig::new().with_batch_size(1).with_seq_len(256);
        batches.extend(model.batches(&records, &config.with_seed(epoch), &())?);
    }

    // The clone shares the frozen weights. Only the adapter is trainable.
    let mut decoder = model.decoder().clone();
    decoder.attach_lora(&LoraConfig::default(), 0)?;
    let mut optimizer = AdamWConfig::new().init();

    let started = Instant::now();
    let mut tokens = 0;
    for (step, batch) in batches.iter().enumerate() {
        let log_probs = decoder.token_log_probs(&batch.inputs, &batch.targets, &batch.layout)?;
        let loss = -log_probs.sum() / batch.target_count as f32;
        let grads = GradientsParams::from_grads(loss.backward(), &decoder);
        decoder = optimizer.step(LEARNING_RATE, decoder, grads);

        tokens += batch.token_count;
        let loss: f32 = loss.into_scalar();
        let speed = tokens as f64 / started.elapsed().as_secs_f64();
        println!(
            "step {}/{}: loss {loss:.3}, {speed:.0} tokens/s",
            step + 1,
            batches.len()
        );
        if started.elapsed() > TIME_LIMIT {
            println!("Out of time, so training stops here.");
            break;
        }
    }

    let model = model.with_decoder(decoder)?;
    let prompt = model.prompt("Why is the sea salty?", None)?;
    let config = GenerateConfig::new().with_max_tokens(40);
    let answers = model.generate(&[prompt], &config, &mut |_, _| {}, &())?;
    println!("\n{}\n", answers[0].text);

    let folder = tempfile::tempdir()?.keep();
    model.decoder().save_lora(&folder)?;
    println!(
        "The adapter is in {}, for PEFT or `rotary generate --adapter`.",
        folder.display()
    );
    Ok(())
}
