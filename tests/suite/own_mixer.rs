//! A recurrent token mixer of a user's own: in a block, in a decoder, in training and in the engine.

use burn::module::{Module, Param, ParamGroup};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::activation::sigmoid;
use burn::tensor::{Bool, Device, Tensor};
use rotary_lm::nn::{BatchPlan, Block, FeedForwardConfig, LayerState, Linear, TokenMixer};
use rotary_lm::{
    AttentionMask, BatchConfig, Decoder, DecoderCache, DecoderConfig, Engine, EngineConfig,
    GenerateConfig, LoraConfig, MultiHeadAttention, MultiHeadAttentionConfig, ObjectiveKind,
    Pretrained, Record, Request, Start, TokenLayout, Tokenizer, TrainJob, WeightType,
};
use serde_json::json;

use crate::support::*;

const WIDTH: usize = 16;

/// `h = a * h + (1 - a) * value(x)`, with a learnt decay `a` for each channel.
#[derive(Module, Debug)]
pub struct MovingAverage {
    value: Linear,
    decay: Param<Tensor<1>>,
}

impl MovingAverage {
    pub fn new(width: usize, device: &Device) -> Self {
        Self {
            value: Linear::from_tensors(noise([width, width], 1, device) * 0.3, None).unwrap(),
            decay: Param::from_tensor(noise([width], 2, device)),
        }
    }
}

impl TokenMixer for MovingAverage {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        let decay: Tensor<2> = sigmoid(self.decay.val()).unsqueeze();
        let values = self.value.forward(x) * (1.0 - decay.clone());
        plan.scan([values], states, |[values], state| {
            let mut average = state.pop().unwrap_or_else(|| decay.zeros_like());
            let mut outputs = Vec::new();
            for value in values.iter_dim(0) {
                average = average * decay.clone() + value;
                outputs.push(average.clone());
            }
            state.push(average);
            Tensor::cat(outputs, 0)
        })
    }
}

/// A model with a recurrent block and then an attention block.
pub fn hybrid(device: &Device) -> Pretrained {
    let config = DecoderConfig::new(257, 2, 32, MultiHeadAttentionConfig::new(WIDTH, 2));
    let mut decoder = config.with_init_std(0.2).init(3, device).unwrap();
    let mixer = MovingAverage::new(WIDTH, device);
    decoder.set_mixer(0, mixer).unwrap();
    Pretrained::new(decoder, Tokenizer::bytes().unwrap()).unwrap()
}

fn logits(model: &Decoder, tokens: &[u32], cache: Option<&mut DecoderCache>) -> Vec<f32> {
    let logits = model.logits(&[tokens], &TokenLayout::default(), cache);
    values(logits.unwrap())
}

#[test]
fn a_block_restarts_its_recurrence_at_each_packed_sequence_as_f64_does() {
    let device = device();
    let zeros = |shape| Linear::from_tensors(Tensor::zeros(shape, &device), None).unwrap();
    let mut feed_forward = FeedForwardConfig::new(WIDTH, 8).init(&device).unwrap();
    feed_forward.down = zeros([WIDTH, 8]);
    let mut block = Block::new(MovingAverage::new(WIDTH, &device), feed_forward).unwrap();
    block.mixer_norm = None;

    let starts = [vec![3, 4, 7], vec![5]];
    let x = noise([2, 9, WIDTH], 5, &device);
    let weight = values(noise([WIDTH, WIDTH], 1, &device) * 0.3);
    let decays = values(noise([WIDTH], 2, &device));
    let mut expected = Vec::new();
    let mut average = [0.0; WIDTH];
    for (token, x) in values(x.clone()).chunks(WIDTH).enumerate() {
        if token % 9 == 0 || starts[token / 9].contains(&(token % 9)) {
            average = [0.0; WIDTH];
        }
        for (i, row) in weight.chunks(WIDTH).enumerate() {
            let value: f64 = row.iter().zip(x).map(|(&w, &x)| w as f64 * x as f64).sum();
            let decay = 1.0 / (1.0 + f64::from(-decays[i]).exp());
            average[i] = decay * average[i] + (1.0 - decay) * value;
            expected.push(x[i] + average[i] as f32);
        }
    }

    let layout = TokenLayout::default().with_mask(AttentionMask::segments(starts.to_vec()));
    let whole = block.forward(x.clone(), &layout, None).unwrap();
    assert_close(&values(whole), &expected, 1e-5, "at once");

    // The chunks end inside sequences, and at their starts.
    let mut state = LayerState::default();
    let chunks = [2, 2, 1, 3, 1].map(|len| {
        let chunk = x.clone().narrow(1, state.len(), len);
        block.forward(chunk, &layout, Some(&mut state)).unwrap()
    });
    let joined = values(Tensor::cat(chunks.to_vec(), 1));
    assert_close(&joined, &expected, 1e-5, "in chunks");

    let blocked = Tensor::<4, Bool>::full([1, 1, 9, 9], false, &device);
    let layout = TokenLayout::default().with_blocked(blocked);
    assert_refused(block.forward(x, &layout, None), &["only attention"]);
}

#[test]
fn a_recurrent_cache_goes_back_only_to_a_snapshot() {
    let model = hybrid(&device()).into_decoder();
    let tokens = tokens();
    let whole = logits(&model, &tokens[..12], None);
    let mut cache = DecoderCache::default();
    logits(&model, &tokens[..5], Some(&mut cache));
    cache.snapshot();
    logits(&model, &[9, 9, 9, 9], Some(&mut cache));
    assert_eq!(
        [3, 5, 8, 9, 20].map(|len| cache.restorable_len(len)),
        [0, 5, 5, 9, 9]
    );

    cache.truncate(7);
    let refused = model.logits(&[[1]], &TokenLayout::default(), Some(&mut cache));
    assert_refused(refused, &["snapshot", "`restorable_len`"]);
    cache.truncate(cache.restorable_len(7));
    let rest = logits(&model, &tokens[5..12], Some(&mut cache));
    assert_close(&rest, &whole[5 * 257..], 1e-4, "after the snapshot");
    cache.truncate(0);
    let again = logits(&model, &tokens[..12], Some(&mut cache));
    assert_close(&again, &whole, 1e-4, "from the start");
}

#[test]
fn it_trains_on_packed_sequences_and_goes_into_records() {
    let device = device().autodiff();
    let model = hybrid(&device);
    let records = [Record::pair("ping ", "pong"), Record::pair("tick ", "tock")];
    let batches = model.batches(&records, &BatchConfig::new(), &()).unwrap();
    let batch = batches.into_iter().next().unwrap();
    let mut decoder = model.decoder().clone();
    let mut optimizer = AdamWConfig::new().init();
    for _ in 0..50 {
        let loss = decoder.loss(&batch.inputs, &batch.targets, &batch.layout);
        let grads = GradientsParams::from_grads(loss.unwrap().backward(), &decoder);
        decoder = optimizer.step(2e-2, decoder, grads);
    }
    let decay = |decoder: &Decoder| {
        let mixer = decoder.blocks()[0].mixer.downcast_ref::<MovingAverage>();
        values(mixer.unwrap().decay.val())
    };
    assert_ne!(decay(&decoder), decay(model.decoder()));

    let restored = hybrid(&device).into_decoder();
    let restored = restored.load_record(decoder.clone().into_record());
    assert_eq!(decay(&restored), decay(&decoder));
    let model = model.with_decoder(restored).unwrap();
    let prompts = ["ping ", "tick "].map(|text| model.prompt(text, None).unwrap());
    let answers = model.generate(&prompts, &GenerateConfig::new(), &mut |_, _| {}, &());
    let texts = Vec::from_iter(answers.unwrap().into_iter().map(|answer| answer.text));
    assert_eq!(texts, ["pong", "tock"]);

    let scratch = Scratch::new();
    assert_refused(
        model.save(scratch.path("model"), None),
        &["token mixer of your own"],
    );
}

#[test]
fn a_job_trains_it_alike_with_gradient_checkpointing_and_shared_prefixes() {
    let scratch = Scratch::new();
    let model = hybrid(&device());
    let pair = |n: usize| Record::pair(format!("{n}+1="), (n + 1).to_string());
    let preference = |n: usize| {
        let record =
            json!({"prompt": format!("{n}+1="), "chosen": (n + 1).to_string(), "rejected": "no"});
        record.to_string() + "\n"
    };
    let preferences = scratch.write("pairs.jsonl", String::from_iter((0..8).map(preference)));
    let before = logits(model.decoder(), &[1, 2, 3], None);
    for objective in [ObjectiveKind::Sft, ObjectiveKind::Dpo] {
        let [plain, checkpointed] = [false, true].map(|recompute| {
            let start = Start::from(model.clone());
            let out = scratch.path(&format!("{objective:?} {recompute}"));
            let mut job = match objective {
                ObjectiveKind::Sft => TrainJob::from_records(start, (0..8).map(pair), out),
                _ => TrainJob::new(start, &preferences, out),
            };
            let settings = &mut job.config.training;
            settings.objective = objective;
            settings.recompute = recompute;
            settings.steps = Some(3);
            settings.lr = Some(1e-2);
            settings.valid_fraction = Some(0.0);
            let report = job.run(&device(), &()).unwrap();
            assert!(!report.is_exported);
            logits(report.model.unwrap().decoder(), &[1, 2, 3], None)
        });
        assert!(plain.iter().zip(&before).any(|(a, b)| (a - b).abs() > 0.05));
        assert_close(&checkpointed, &plain, 2e-3, format!("{objective:?}"));
    }

    // Dropout would drop other weights when a block is recomputed.
    let attention = MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(Some(0.1));
    let decoder = DecoderConfig::new(257, 1, 32, attention).init(0, &device());
    let start = Start::from(model.with_decoder(decoder.unwrap()).unwrap());
    let mut job = TrainJob::from_records(start, (0..8).map(pair), scratch.path("dropout"));
    job.config.training.recompute = true;
    assert_refused(
        job.run(&device(), &()),
        &["gradient checkpointing", "dropout"],
    );
}

#[test]
fn the_engine_restores_the_state_after_rejected_drafts_and_for_shared_prefixes() {
    let model = hybrid(&device());
    let mut draft = model.decoder().clone();
    draft
        .set_mixer(1, MovingAverage::new(WIDTH, &device()))
        .unwrap();
    let draft = model.clone().with_decoder(draft).unwrap();
    let prompt = |kind: u32| {
        let shared = (0..70).map(|i| i * i % 5);
        Vec::from_iter(shared.chain((0..20 + kind).map(|i| (i * kind + i / 3) % 5)))
    };
    let greedy = GenerateConfig::new()
        .with_max_tokens(16)
        .with_ignore_eos(true);
    // With five tokens to choose from, prompt lookup is often right and often wrong.
    let few = |_: &[u32], logits: &mut [f32]| {
        logits[5..].fill(f32::NEG_INFINITY);
        Ok(())
    };
    let expected = [1, 2, 3].map(|kind| {
        let mut tokens = prompt(kind);
        for _ in 0..16 {
            let last = model
                .decoder()
                .last_logits(&[&tokens], &TokenLayout::default(), None);
            let last = values(last.unwrap());
            tokens.extend((0..5).max_by(|&a, &b| last[a as usize].total_cmp(&last[b as usize])));
        }
        tokens.split_off(tokens.len() - 16)
    });

    for draft in [None, Some(&draft)] {
        let config = EngineConfig::new()
            .with_chunk_tokens(32)
            .with_max_sequences(2);
        let mut engine = Engine::new(&model, config).unwrap();
        if let Some(draft) = draft {
            engine = engine.with_draft(draft).unwrap();
        }
        let requests =
            [1, 2, 3].map(|kind| Request::new(prompt(kind), greedy.clone()).with_hook(few));
        let answers = engine
            .complete(requests.into(), &mut |_, _| {}, &())
            .unwrap();
        for (answer, expected) in answers.iter().zip(&expected) {
            assert_eq!(answer.tokens, *expected);
        }
        assert!(
            answers
                .iter()
                .any(|own| own.accepted_tokens < own.guessed_tokens)
        );
        assert!(answers[2].cached_tokens >= 32);
    }
}

#[test]
fn the_engine_counts_a_recurrent_state_as_memory() {
    let device = device();
    let model = hybrid(&device);
    let mut decoder = model.decoder().clone();
    decoder
        .set_mixer(1, MovingAverage::new(WIDTH, &device))
        .unwrap();
    let model = model.with_decoder(decoder).unwrap();
    // Two layers, each with its state and four snapshots, and nothing for each token.
    let bytes = 2 * 5 * 4 * WIDTH as u64;
    let run = |bytes| {
        let mut engine = Engine::new(&model, EngineConfig::new().with_cache_bytes(Some(bytes)))?;
        let config = GenerateConfig::new()
            .with_max_tokens(3)
            .with_ignore_eos(true);
        engine.complete(vec![Request::new(tokens(), config)], &mut |_, _| {}, &())
    };
    assert_eq!(run(bytes).unwrap()[0].tokens.len(), 3);
    assert_refused(run(bytes - 1), &["does not fit"]);
}

/// Two recurrences in a row, and a list of parameters of different shapes.
#[derive(Module, Debug)]
struct Stacked {
    averages: Vec<MovingAverage>,
    factors: Vec<Param<Tensor<2>>>,
}

impl TokenMixer for Stacked {
    fn mix(&self, mut x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        for (average, factor) in self.averages.iter().zip(&self.factors) {
            x = average.mix(x, plan, states).matmul(factor.val());
        }
        x
    }
}

#[test]
fn a_mixer_with_two_scans_decodes_reuses_a_prompt_and_resumes() {
    let device = device();
    let factor = |shape| Param::from_tensor(noise(shape, 4, &device) * 0.3);
    let mixer = Stacked {
        averages: vec![
            MovingAverage::new(WIDTH, &device),
            MovingAverage::new(4, &device),
        ],
        factors: vec![factor([WIDTH, 4]), factor([4, WIDTH])],
    };
    let model = hybrid(&device);
    let mut decoder = model.decoder().clone();
    decoder.set_mixer(1, mixer).unwrap();
    let tokens = tokens();
    let mut cache = DecoderCache::default();
    let chunks = [&tokens[..5], &tokens[5..9]].map(|own| logits(&decoder, own, Some(&mut cache)));
    assert_close(
        &chunks.concat(),
        &logits(&decoder, &tokens[..9], None),
        1e-4,
        "cached",
    );

    let model = model.with_decoder(decoder).unwrap();
    let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
    let [first, second] = [(); 2].map(|()| {
        let request = Request::new(tokens.clone(), GenerateConfig::new().with_max_tokens(4));
        engine
            .complete(vec![request], &mut |_, _| {}, &())
            .unwrap()
            .remove(0)
    });
    assert_eq!(
        (second.tokens, second.cached_tokens),
        (first.tokens, 40 - 13)
    );

    let scratch = Scratch::new();
    let records = (0..8).map(|n| Record::pair(format!("{n}+1="), (n + 1).to_string()));
    let mut job = TrainJob::from_records(Start::from(model.clone()), records, scratch.path("run"));
    job.config.training.steps = Some(2);
    job.config.training.valid_fraction = Some(0.0);
    job.resume = true;
    let [trained, resumed] = [(); 2].map(|()| {
        let model = job.run(&device, &()).unwrap().model.unwrap();
        logits(model.decoder(), &[1, 2, 3], None)
    });
    assert_eq!(trained, resumed);

    // The mixers' own parameters are frozen under an adapter, so they do not keep it from being saved.
    let mut decoder = model.into_decoder();
    decoder.attach_lora(&LoraConfig::default(), 0).unwrap();
    decoder.save_lora(scratch.path("adapter")).unwrap();
    assert!(scratch.path("adapter/adapter_model.safetensors").exists());
}

/// Attention inside a mixer of the user's own.
#[derive(Module, Debug)]
struct Wrapped {
    inner: MultiHeadAttention,
}

impl TokenMixer for Wrapped {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        self.inner.mix(x, plan, states)
    }
}

#[test]
fn a_mixer_can_wrap_a_loaded_attention_and_lora_adapts_the_rest() {
    let device = device().autodiff();
    let mut model = checkpoint("llama").load(WeightType::Auto, &device).unwrap();
    let attention: &MultiHeadAttention = model.blocks()[0].mixer.downcast_ref().unwrap();
    let inner = attention.clone();
    model.set_mixer(0, Wrapped { inner }).unwrap();
    let config = LoraConfig::default().with_targets(["q_proj"]);
    model.attach_lora(&config, 0).unwrap();
    assert_scores(&model, &expected_log_probs("llama"), "wrapped");

    let tokens = tokens();
    let mut cache = DecoderCache::default();
    let chunks = [&tokens[..5], &tokens[5..9]].map(|own| logits(&model, own, Some(&mut cache)));
    assert_close(
        &chunks.concat(),
        &logits(&model, &tokens[..9], None),
        PARITY,
        "cached",
    );

    let trained =
        |model: &Decoder| GradientsParams::from_grads(loss(model).backward(), model).len();
    assert_eq!(trained(&model), 2);
    let group = ParamGroup::from_predicate("blocks.0.attention.inner.output");
    assert_eq!(trained(&model.unfreeze_group(group)), 3);
}

#[test]
fn a_mixer_that_does_not_fit_is_refused() {
    #[derive(Module, Debug)]
    struct Narrow {
        linear: Linear,
        video: Option<Param<Tensor<5>>>,
    }
    impl TokenMixer for Narrow {
        fn mix(&self, x: Tensor<2>, _: &BatchPlan, _: &mut [&mut LayerState]) -> Tensor<2> {
            self.linear.forward(x)
        }
    }
    let device = device();
    let mut model = hybrid(&device).into_decoder();
    let before = logits(&model, &[1, 2, 3], None);
    let mut narrow = Narrow {
        linear: Linear::from_tensors(noise([3, WIDTH], 0, &device), None).unwrap(),
        video: None,
    };
    assert_refused(model.set_mixer(2, narrow.clone()), &["no block 2"]);
    assert_refused(model.set_mixer(1, narrow.clone()), &["[3, 16] into [3, 3]"]);
    narrow.video = Some(Param::from_tensor(noise([1; 5], 0, &device)));
    assert_refused(model.set_mixer(1, narrow), &["4 axes"]);

    #[derive(Module, Debug)]
    struct WithoutScan {}
    impl TokenMixer for WithoutScan {
        fn mix(&self, x: Tensor<2>, _: &BatchPlan, _: &mut [&mut LayerState]) -> Tensor<2> {
            x.cumsum(0)
        }
    }
    assert_refused(model.set_mixer(1, WithoutScan {}), &["token by token"]);
    let encoder = MultiHeadAttentionConfig::new(WIDTH, 2).with_causal(false);
    assert_refused(
        model.set_mixer(1, encoder.init(&device).unwrap()),
        &["causal"],
    );
    assert_eq!(logits(&model, &[1, 2, 3], None), before);

    let x = noise([1, 2, WIDTH], 0, &device);
    let mut state = LayerState::default();
    let mut run = |index: usize| {
        model.blocks()[index].forward(x.clone(), &TokenLayout::default(), Some(&mut state))
    };
    run(0).unwrap();
    assert_refused(run(1), &["another kind of mixer"]);
}
