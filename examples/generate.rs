//! Streams a chat model's answer: `cargo run --release --example generate -- [PROMPT] [MODEL]`

use std::io::Write;

use rotary_lm::{Backend, LoadOptions, Pretrained};

fn main() -> rotary_lm::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let question = arguments.next().unwrap_or("Why is the sea salty?".into());
    let name = arguments
        .next()
        .unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());

    let options = LoadOptions::new(name).for_generation();
    let model = Pretrained::load(&options, &Backend::Auto.open()?.device, &())?;
    let mut show = |_, piece: &str| {
        print!("{piece}");
        let _ = std::io::stdout().flush();
    };
    let answers = model.generate(
        &[model.prompt(&question, None)?],
        &model.generation_defaults(),
        &mut show,
        &(),
    )?;
    println!("\n[{:.1} tokens/s]", answers[0].decode_tokens_per_second);
    Ok(())
}
