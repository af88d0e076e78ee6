//! Sorts support messages into four topics, with a head on the hidden states of a frozen
//! SmolLM2-135M-Instruct. The head is trained, saved, loaded into a new module and scored on
//! messages that it has not seen.

use rotary_lm::burn;

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{Device, Int, Tensor};
use rotary_lm::nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig};
use rotary_lm::{AttentionMask, Backend, LoadOptions, Pretrained, TokenLayout};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const DATA: &str = include_str!("data/messages.tsv");
const TOPICS: [&str; 4] = ["account", "billing", "delivery", "repair"];

#[derive(Module, Debug)]
struct Head {
    norm: RmsNorm,
    linear: Linear,
}

impl Head {
    fn new(width: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            norm: RmsNormConfig::new(width).init(device)?,
            linear: LinearConfig::new(width, TOPICS.len())
                .with_bias(true)
                .init(device)?,
        })
    }

    fn forward(&self, features: Tensor<2>) -> Tensor<2> {
        self.linear.forward(self.norm.forward(features))
    }
}

/// Each text's mean hidden state, `[texts, width]`.
fn features(model: &Pretrained, texts: &[&str]) -> Result<Tensor<2>> {
    let mut means = Vec::new();
    for texts in texts.chunks(16) {
        let mut rows = Vec::new();
        for text in texts {
            rows.push(model.tokenizer().encode(text)?);
        }
        let lengths: Vec<usize> = rows.iter().map(Vec::len).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        for row in &mut rows {
            row.resize(longest, 0);
        }
        let layout = TokenLayout::default().with_mask(AttentionMask::right_padded(&lengths));
        let hidden = model.decoder().hidden_states(&rows, &layout, None)?;
        for (states, length) in hidden.iter_dim(0).zip(lengths) {
            means.push(states.narrow(1, 0, length).mean_dim(1).squeeze_dim(1));
        }
    }
    Ok(Tensor::cat(means, 0))
}

/// The features and the topics of some lines of the data.
fn encode(model: &Pretrained, lines: &[&str]) -> Result<(Tensor<2>, Tensor<1, Int>)> {
    let mut texts = Vec::new();
    let mut labels = Vec::new();
    for line in lines {
        let (topic, text) = line.split_once('\t').ok_or("a line has no tab")?;
        let label = TOPICS.iter().position(|&known| known == topic);
        labels.push(label.ok_or("a line has an unknown topic")? as i32);
        texts.push(text);
    }
    let features = features(model, &texts)?;
    let labels = Tensor::from_ints(&labels[..], &features.device());
    Ok((features, labels))
}

fn main() -> Result<()> {
    let device = Backend::Auto.open()?.device;
    let options = LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
    let model = Pretrained::load(&options, &device, &())?;
    let width = model.decoder().config().attention.width;
    // The topics take turns in the file, so its last quarter is a fair sample.
    let lines: Vec<&str> = DATA.lines().collect();
    let (train, held_out) = lines.split_at(lines.len() * 3 / 4);

    // The model is frozen, so its part is computed once.
    let (features, labels) = encode(&model, train)?;
    let training_device = device.clone().autodiff();
    training_device.seed(0);
    let cross_entropy = CrossEntropyLossConfig::new().init(&training_device);
    let mut head = Head::new(width, &training_device)?;
    let mut optimizer = AdamWConfig::new().init();
    for step in 1..=200 {
        let loss = cross_entropy.forward(head.forward(features.clone()), labels.clone());
        let grads = GradientsParams::from_grads(loss.backward(), &head);
        head = optimizer.step(3e-3, head, grads);
        if step % 50 == 0 {
            println!("step {step}: loss {:.3}", loss.into_scalar::<f32>());
        }
    }

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("head.bpk");
    head.save_file(&path)?;
    let head = Head::new(width, &device)?.try_load_file(&path)?;

    let (features, labels) = encode(&model, held_out)?;
    let guesses = head.forward(features).argmax(1).squeeze_dim(1);
    let right: i32 = guesses.equal(labels).int().sum().into_scalar();
    println!(
        "The reloaded head sorts {right} of {} held-out messages correctly.",
        held_out.len()
    );
    Ok(())
}
