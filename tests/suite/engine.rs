//! The engine: requests that share steps and prefixes, speculative decoding and hooks.

use std::collections::BTreeMap;

use burn::tensor::Device;
use proptest::prelude::*;
use rotary_lm::{
    Backend, Completion, Engine, EngineConfig, Error, FinishReason, GenerateConfig, LoadOptions,
    ModelId, Pretrained, Request, RequestId, RopeOverride, ScalingKind, Source, Update, WeightType,
};
use serde_json::json;

use crate::support::*;

/// What one token takes in the chat model's cache: 2 layers of keys and values, 2 heads of 16.
const TOKEN_BYTES: u64 = 2 * 2 * 2 * 16 * 4;

pub fn roomy(scratch: &Scratch) -> LoadOptions {
    LoadOptions::new(scratch.model_with("chat", &json!({"max_position_embeddings": 4096})))
}

/// `len` tokens. Prompts of one `kind` start the same way.
pub fn prompt(kind: usize, len: usize) -> Vec<u32> {
    Vec::from_iter((0..len).map(|i| (5 + (i * i + 7 * i * kind + 31 * kind) % 271) as u32))
}

pub fn greedy(max_tokens: usize) -> GenerateConfig {
    GenerateConfig::new()
        .with_max_tokens(max_tokens)
        .with_ignore_eos(true)
}

fn plain() -> EngineConfig {
    EngineConfig::for_batches(1).with_speculate(false)
}

fn complete(engine: &mut Engine, request: Request) -> Completion {
    let answers = engine.complete(vec![request], &mut |_, _| {}, &());
    answers.unwrap().remove(0)
}

fn alone(model: &Pretrained, prompt: &[u32], config: &GenerateConfig) -> Completion {
    let mut engine = Engine::new(model, plain()).unwrap();
    complete(&mut engine, Request::new(prompt.to_vec(), config.clone()))
}

/// The outcomes of the updates that it is given, whose pieces must join to them.
#[derive(Default)]
struct Outcomes {
    pieces: BTreeMap<RequestId, (String, Vec<u32>)>,
    ended: BTreeMap<RequestId, rotary_lm::Result<Completion>>,
}

impl Outcomes {
    fn add(&mut self, updates: impl IntoIterator<Item = Update>) {
        for update in updates {
            assert!(!self.ended.contains_key(&update.id));
            let (text, tokens) = self.pieces.entry(update.id).or_default();
            *text += &update.text;
            tokens.extend(update.tokens.iter().map(|score| score.token));
            if let Some(Ok(completion)) = &update.outcome {
                assert_eq!((&completion.text, &completion.tokens), (&*text, &*tokens));
            }
            self.ended
                .extend(update.outcome.map(|outcome| (update.id, outcome)));
        }
    }

    fn drain(&mut self, engine: &mut Engine) {
        while !engine.is_idle() {
            self.add(engine.step(&()));
        }
    }

    fn answer(&self, id: RequestId) -> &Completion {
        self.ended[&id].as_ref().unwrap()
    }
}

/// Each request joins a step after the one before, and must get the answer that it gets alone.
fn assert_as_alone(
    model: &Pretrained,
    config: EngineConfig,
    asks: &[(Vec<u32>, GenerateConfig)],
    tolerance: f32,
) {
    let mut engine = Engine::new(model, config).unwrap();
    let mut outcomes = Outcomes::default();
    let mut ids = Vec::new();
    for (prompt, config) in asks {
        ids.push(
            engine
                .add(Request::new(prompt.clone(), config.clone()))
                .unwrap(),
        );
        outcomes.add(engine.step(&()));
    }
    outcomes.drain(&mut engine);
    for (id, (prompt, config)) in ids.into_iter().zip(asks) {
        let expected = alone(model, prompt, config);
        assert_eq!(outcomes.answer(id).tokens, expected.tokens, "{id:?}");
        assert_close(
            &outcomes.answer(id).logprobs,
            &expected.logprobs,
            tolerance,
            prompt.len(),
        );
    }
}

pub fn requests_among_others(device: &Device) {
    let scratch = Scratch::new();
    let model = Pretrained::load(&roomy(&scratch), device, &()).unwrap();
    // The longest has two spans of keys on a GPU.
    let asks =
        [(1, 50), (2, 3), (1, 270), (3, 1)].map(|(kind, len)| (prompt(kind, len), greedy(8)));
    assert_as_alone(
        &model,
        EngineConfig::new().with_chunk_tokens(32),
        &asks,
        PARITY,
    );
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn on_the_cpu_kernels_company_changes_no_bit(
        asks in prop::collection::vec((0..3_usize, 1..90_usize, 1..16_usize, any::<bool>()), 2..15),
        chunk_tokens in 32..70_usize,
        quantized in any::<bool>(),
    ) {
        let scratch = Scratch::new();
        let weights = if quantized { rounded_type() } else { WeightType::Auto };
        let model = load(&roomy(&scratch).with_weight_type(weights));
        let ask = |&(kind, len, new, samples): &(usize, usize, usize, bool)| {
            let config = greedy(new).with_temperature(f64::from(samples)).with_seed(len as u64);
            (prompt(kind, len), config)
        };
        let is_exact = matches!(backend(), Backend::Flex | Backend::NdArray);
        let config = EngineConfig::new().with_chunk_tokens(chunk_tokens);
        let asks = Vec::from_iter(asks.iter().map(ask));
        assert_as_alone(&model, config, &asks, if is_exact { 0.0 } else { 0.05 });
    }
}

#[test]
fn each_request_follows_its_own_frequencies_and_remapping() {
    let scratch = Scratch::new();
    let dynamic = RopeOverride::default().with_scaling(ScalingKind::Dynamic, 4.0);
    let mut extended = RopeOverride::default();
    extended.scaling = Some(ScalingKind::SelfExtend);
    for rope in [dynamic, extended] {
        let model = load(&LoadOptions::new(scratch.model("chat")).with_rope(rope));
        let asks = [120, 20, 150, 126].map(|len| (prompt(1, len), greedy(14)));
        assert_as_alone(&model, EngineConfig::new(), &asks, PARITY);
    }
}

#[test]
fn a_long_prompt_stalls_nobody_and_a_cancelled_request_frees_its_place() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let config = EngineConfig::new()
        .with_chunk_tokens(32)
        .with_max_sequences(2);
    let mut engine = Engine::new(&model, config).unwrap();
    let [long, short, waiting] = [(1, 300), (2, 5), (3, 5)].map(|(kind, len)| {
        engine
            .add(Request::new(prompt(kind, len), greedy(99)))
            .unwrap()
    });
    let mut outcomes = Outcomes::default();
    for _ in 0..5 {
        let updates = engine.step(&());
        assert_eq!(
            Vec::from_iter(updates.iter().map(|update| update.id)),
            [short]
        );
        outcomes.add(updates);
    }
    outcomes.add(engine.cancel(short));
    assert!(engine.cancel(short).is_none());
    assert_eq!(
        outcomes.answer(short).finish_reason,
        FinishReason::Interrupted
    );
    assert_eq!(engine.step(&())[0].id, waiting);
    let last = engine.cancel(long).unwrap().outcome.unwrap().unwrap();
    assert!(last.tokens.is_empty() && !engine.is_idle());
}

#[test]
fn a_prefix_is_computed_once_as_far_as_memory_allows() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let question = |kind, tail| [prompt(kind, 100), prompt(tail, 80)].concat();
    for (prefix_bytes, after_another) in [(1 << 20, 100), (250 * TOKEN_BYTES, 0)] {
        let config = EngineConfig::new().with_prefix_bytes(prefix_bytes);
        let mut engine = Engine::new(&model, config).unwrap();
        for (prompt, cached) in [
            (question(1, 5), 0),
            (question(1, 6), 100),
            (question(1, 6), 180 - 13),
            (question(2, 5), 0),
            (question(1, 7), after_another),
        ] {
            let found = complete(&mut engine, Request::new(prompt.clone(), greedy(3)));
            assert_eq!(found.cached_tokens, cached);
            assert_close(
                &found.logprobs,
                &alone(&model, &prompt, &greedy(3)).logprobs,
                PARITY,
                cached,
            );
        }
    }
}

#[test]
fn requests_take_turns_in_a_small_memory_and_one_that_cannot_fit_fails_alone() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let budget = |tokens| EngineConfig::new().with_cache_bytes(Some(tokens * TOKEN_BYTES));
    // Both start, and neither can grow while the other runs.
    let asks = [1, 2].map(|kind| (prompt(kind, 10), greedy(280)));
    assert_as_alone(&model, budget(540), &asks, PARITY);

    let mut engine = Engine::new(&model, budget(40)).unwrap();
    assert_refused(
        engine.add(Request::new(prompt(1, 50), greedy(1))),
        &["51 tokens", "hold 40"],
    );
    let [greedy_for_memory, modest] = [100, 10].map(|new| {
        engine
            .add(Request::new(prompt(1, 10), greedy(new)))
            .unwrap()
    });
    let mut outcomes = Outcomes::default();
    outcomes.drain(&mut engine);
    assert!(matches!(
        outcomes.ended[&greedy_for_memory],
        Err(Error::Device(_))
    ));
    assert_eq!(outcomes.answer(modest).tokens.len(), 10);
}

#[test]
fn guesses_from_the_context_or_a_draft_change_no_answer() {
    let scratch = Scratch::new();
    let options = roomy(&scratch);
    let model = load(&options);
    let relative = load(&options.with_adapter(fixture("adapters/chat-lora")));
    let mut accepted = [0; 3];
    let mut guessed = 0;
    for temperature in [0.0, 0.3] {
        let config = greedy(60).with_temperature(temperature).with_seed(5);
        let expected = alone(&model, &prompt(1, 20), &config);
        assert_eq!(expected.guessed_tokens, 0);
        for (draft, accepted) in [None, Some(&model), Some(&relative)]
            .into_iter()
            .zip(&mut accepted)
        {
            let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
            if let Some(draft) = draft {
                engine = engine.with_draft(draft).unwrap();
            }
            let found = complete(&mut engine, Request::new(prompt(1, 20), config.clone()));
            assert_eq!(
                (&found.tokens, &found.text),
                (&expected.tokens, &expected.text)
            );
            assert_close(&found.logprobs, &expected.logprobs, PARITY, temperature);
            *accepted += found.accepted_tokens;
            guessed += found.guessed_tokens;
        }
    }
    assert!(accepted[0] > 0 && accepted[1] > accepted[0], "{accepted:?}");
    assert!(guessed > accepted.iter().sum(), "no guess was wrong");

    let folder = scratch.path("chat");
    copy_folder(&fixture("tokenizers/byte-fallback"), &folder);
    let stranger = load(&LoadOptions::new(folder));
    let engine = Engine::new(&model, EngineConfig::new()).unwrap();
    assert_refused(engine.with_draft(&stranger), &["other tokens"]);
}

#[test]
fn a_hook_steers_its_own_request_and_fails_no_other() {
    let scratch = Scratch::new();
    let model = load(&roomy(&scratch));
    let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
    let request = || Request::new(prompt(1, 20), greedy(12));
    let mut calls = 0;
    let cycle = move |answer: &[u32], logits: &mut [f32]| {
        assert_eq!(answer.len(), calls);
        logits[40 + calls % 3] += 1000.0;
        calls += 1;
        Ok(())
    };
    let give_up = |_: &[u32], _: &mut [f32]| Err(Error::Invalid("no".into()));
    let [steered, failed, free] = [
        request().with_hook(cycle),
        request().with_hook(give_up),
        request(),
    ]
    .map(|request| engine.add(request).unwrap());
    let mut outcomes = Outcomes::default();
    outcomes.drain(&mut engine);

    let found = outcomes.answer(steered);
    assert_eq!(found.tokens, [40, 41, 42].repeat(4));
    let all = [prompt(1, 20), found.tokens.clone()].concat();
    assert_close(
        &found.logprobs,
        &model.decoder().log_probs(&all).unwrap()[19..],
        PARITY,
        "before the hook",
    );
    assert!(outcomes.ended[&failed].is_err());
    assert_eq!(
        outcomes.answer(free).tokens,
        alone(&model, &prompt(1, 20), &greedy(12)).tokens
    );
}

#[test]
fn a_prompt_is_scored_as_transformers_scores_it() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("llama")));
    let mut engine = Engine::new(&model, EngineConfig::new().with_chunk_tokens(32)).unwrap();
    complete(&mut engine, Request::new(tokens(), greedy(1)));
    let request = Request::new(tokens().repeat(2), greedy(0));
    engine
        .add(request.with_prompt_scores().with_likeliest(67))
        .unwrap();
    let mut scores = Vec::new();
    while !engine.is_idle() {
        scores.extend(
            engine
                .step(&())
                .into_iter()
                .flat_map(|update| update.prompt_scores),
        );
    }
    assert!(
        scores
            .iter()
            .map(|score| score.token)
            .eq(tokens().repeat(2).drain(1..))
    );
    let found = Vec::from_iter(scores.iter().map(|score| score.log_prob));
    assert_close(&found[..39], &expected_log_probs("llama"), PARITY, "scores");
    for score in scores {
        let all = &score.likeliest;
        assert!(all.is_sorted_by(|a, b| a.log_prob >= b.log_prob));
        assert!((all.iter().map(|one| one.log_prob.exp()).sum::<f32>() - 1.0).abs() < 1e-4);
    }
}

#[test]
fn adapters_on_one_base_answer_as_when_loaded_alone() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("llama"));
    let folders =
        ["lora", "rslora", "tokens", "head"].map(|name| fixture(&format!("adapters/llama-{name}")));
    let sources = folders.each_ref().map(Source::new);
    let (base, adapted) =
        Pretrained::load_with_adapters(&options, &sources, &device(), &()).unwrap();
    let mut engine = Engine::new(&base, EngineConfig::new()).unwrap();
    let mut requests = vec![Request::new(tokens(), greedy(4))];
    let mut expected = vec![alone(&load(&options), &tokens(), &greedy(4))];
    for (model, folder) in adapted.iter().zip(&folders) {
        requests
            .push(Request::new(tokens(), greedy(4)).with_model(engine.add_model(model).unwrap()));
        expected.push(alone(
            &load(&options.clone().with_adapter(folder)),
            &tokens(),
            &greedy(4),
        ));
    }
    let found = engine.complete(requests, &mut |_, _| {}, &()).unwrap();
    assert_ne!(found[0].logprobs, found[1].logprobs);
    for (found, expected) in found.iter().zip(&expected) {
        assert_close(&found.logprobs, &expected.logprobs, PARITY, "an adapter");
    }
}

#[test]
fn an_engine_owns_its_models_and_changes_them_while_it_runs() {
    struct Application {
        engine: Engine,
    }
    fn is_owned<T: Send + 'static>(_: &T) {}

    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("llama"));
    let adapted = options.clone().with_adapter(fixture("adapters/llama-lora"));
    let expected = [&options, &adapted].map(|own| alone(&load(own), &tokens(), &greedy(6)));
    assert_ne!(expected[0].logprobs, expected[1].logprobs);

    let engine = Engine::new(&load(&options), EngineConfig::new()).unwrap();
    let mut application = Application { engine };
    is_owned(&application);
    let engine = &mut application.engine;
    let request = || Request::new(tokens(), greedy(6));
    let first = ModelId::default();
    let mut outcomes = Outcomes::default();
    let on_base = engine.add(request()).unwrap();
    outcomes.add(engine.step(&()));
    assert_refused(engine.remove_model(first), &["add another"]);

    // The adapter's model has the very parameters of the base, and no copy of them.
    let gain = |model: &Pretrained| format!("{:?}", model.decoder().blocks()[0].mixer_norm);
    let shared = engine.model().load_sharing(&adapted, &()).unwrap();
    assert_eq!(gain(&shared), gain(engine.model()));
    let rounded = adapted.with_weight_type(rounded_type());
    assert_ne!(
        gain(&shared.load_sharing(&rounded, &()).unwrap()),
        gain(&shared)
    );

    let second = engine.add_model(&shared).unwrap();
    drop(shared);
    engine.remove_model(first).unwrap();
    assert!(engine.get_model(first).is_none() && engine.get_model(second).is_some());
    assert_refused(engine.add(request().with_model(first)), &["removed"]);
    let on_adapter = engine.add(request()).unwrap();
    outcomes.drain(engine);
    for (id, expected) in [on_base, on_adapter].iter().zip(&expected) {
        let found = outcomes.ended[id].as_ref().unwrap();
        assert_close(&found.logprobs, &expected.logprobs, PARITY, "an answer");
    }
}
