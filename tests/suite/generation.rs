//! The generation loop: batches, stop rules, seeds and chat.

use burn::tensor::Device;
use rotary_lm::{
    Chat, Completion, Engine, EngineConfig, FinishReason, GenerateConfig, LoadOptions, LogitsHook,
    Pretrained, Request, RopeOverride, ScalingKind, SchemaCompiler, TokenLayout,
};
use serde_json::json;

use crate::support::*;

fn twelve() -> GenerateConfig {
    GenerateConfig::new().with_max_tokens(12)
}

fn answer(model: &Pretrained, prompt: &[u32], config: &GenerateConfig) -> Completion {
    let mut streamed = String::new();
    let answer = model
        .generate(
            &[prompt.to_vec()],
            config,
            &mut |_, piece| streamed += piece,
            &(),
        )
        .unwrap()
        .remove(0);
    assert_eq!(streamed, answer.text);
    answer
}

/// Makes an answer start with these tokens.
pub fn script(tokens: &[u32]) -> impl LogitsHook + use<> {
    let tokens = tokens.to_vec();
    move |answer: &[u32], logits: &mut [f32]| {
        if let Some(&id) = tokens.get(answer.len()) {
            logits[id as usize] += 1000.0;
        }
        Ok(())
    }
}

/// transformers answered each prompt alone. Here prompts of different lengths go together.
pub fn greedy_answers(device: &Device) {
    let scratch = Scratch::new();
    let model = Pretrained::load(&LoadOptions::new(scratch.model("chat")), device, &()).unwrap();
    for penalty in [1.0, 1.5] {
        let cases = Vec::from_iter(
            cases("answers.jsonl")
                .into_iter()
                .filter(|case| case["repeat_penalty"] == penalty),
        );
        let prompts = Vec::from_iter(
            cases
                .iter()
                .map(|case| model.prompt(text(&case["prompt"]), None).unwrap()),
        );
        let answers = model
            .generate(
                &prompts,
                &twelve().with_repeat_penalty(penalty),
                &mut |_, _| {},
                &(),
            )
            .unwrap();
        assert_eq!(answers.len(), 3);
        for (answer, case) in answers.iter().zip(&cases) {
            assert_eq!(answer.prompt_tokens, list::<u32>(&case["prompt_tokens"]));
            assert_eq!(
                (&answer.tokens, &*answer.text),
                (&list(&case["tokens"]), text(&case["text"]))
            );
            assert_close(
                &answer.logprobs,
                &list(&case["logprobs"]),
                PARITY,
                "log-probabilities",
            );
        }
    }
}

#[test]
fn every_way_of_naming_an_end_token_stops_its_row_alone() {
    let cases = cases("answers.jsonl");
    let [(prompt, whole), (other, other_whole)] = [1, 3].map(|i| {
        (
            list::<u32>(&cases[i]["prompt_tokens"]),
            list::<u32>(&cases[i]["tokens"]),
        )
    });
    let end = *whole[1..]
        .iter()
        .find(|id| !other_whole.contains(id))
        .unwrap();
    let count = 1 + whole.iter().position(|&id| id == end).unwrap();
    for (in_config, in_generation) in [
        (json!(end), json!(null)),
        (json!([2, end]), json!(2)),
        (json!(null), json!([end])),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.model_with("chat", &json!({ "eos_token_id": in_config }));
        scratch.write(
            "chat/generation_config.json",
            json!({ "eos_token_id": in_generation }).to_string(),
        );
        let model = load(&LoadOptions::new(folder));
        let config = twelve().with_repeat_penalty(1.5);
        let answers = model
            .generate(
                &[prompt.clone(), other.clone()],
                &config,
                &mut |_, _| {},
                &(),
            )
            .unwrap();
        assert_eq!(
            (&answers[0].tokens[..], answers[0].finish_reason),
            (&whole[..count], FinishReason::Stop)
        );
        assert_eq!(answers[1].tokens, other_whole);
        assert_eq!(
            answer(&model, &prompt, &config.with_ignore_eos(true)).tokens,
            whole
        );
    }
}

#[test]
fn sampling_repeats_by_seed_and_stop_texts_cut_the_stream() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    scratch.write(
        "chat/generation_config.json",
        r#"{"do_sample": true, "temperature": 9, "top_k": -1, "max_new_tokens": 100}"#,
    );
    let model = load(&LoadOptions::new(folder));
    let config = model
        .generation_defaults()
        .with_ignore_eos(true)
        .with_seed(3);
    let whole = answer(&model, &[1, 70], &config);
    assert_eq!(
        (whole.tokens.len(), whole.finish_reason),
        (100, FinishReason::Length)
    );
    assert!(
        whole
            .tokens
            .iter()
            .any(|&id| id as usize >= model.tokenizer().vocab_size()),
        "no spare id came up"
    );
    assert_eq!(answer(&model, &[1, 70], &config).tokens, whole.tokens);
    assert_ne!(
        answer(&model, &[1, 70], &config.clone().with_seed(4)).tokens,
        whole.tokens
    );

    let stop: String = whole.text.chars().skip(20).take(5).collect();
    let cut = answer(
        &model,
        &[1, 70],
        &config.with_stop(vec!["never said".into(), stop.clone()]),
    );
    assert_eq!(
        (&*cut.text, cut.finish_reason),
        (whole.text.split(&stop).next().unwrap(), FinishReason::Stop)
    );
}

#[test]
fn a_stop_text_may_hold_special_tokens() {
    for tokenizer in ["byte-level", "byte-fallback"] {
        let scratch = Scratch::new();
        let folder = scratch.model("chat");
        copy_folder(&fixture("tokenizers").join(tokenizer), &folder);
        let model = load(&LoadOptions::new(folder));
        let mut tokens = model
            .tokenizer()
            .encode("x\n<|turn|>y<pad>z<|turn|>w<|end|>")
            .unwrap();
        // The start token, and the spaces that SentencePiece puts after special tokens.
        tokens.retain(|&id| id != 1 && (tokenizer == "byte-level" || id != 261));
        for (stop, expected) in [
            ("<|turn|>", "x\n"),
            ("\n<|turn|>y", "x"),
            ("<|turn|>w", "x\nyz"),
            ("w<|end|>", "x\nyz"),
            ("yz", "x\n"),
            ("turn", "x\nyzw"),
            ("<|turn|>never", "x\nyzw"),
        ] {
            let config = twelve().with_stop(vec![stop.into()]);
            let request = Request::new(vec![1], config).with_hook(script(&tokens));
            let mut streamed = String::new();
            let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
            let answers = engine.complete(vec![request], &mut |_, piece| streamed += piece, &());
            let found = answers.unwrap().remove(0);
            assert_eq!(
                (&*found.text, &*streamed),
                (expected, expected),
                "{tokenizer}, {stop:?}"
            );
            assert_eq!(found.finish_reason, FinishReason::Stop);
        }
    }
}

#[test]
fn equal_prompts_get_independent_samples_that_repeat_by_seed() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")).for_generation());
    let prompt = model.prompt("yes", None).unwrap();
    let warm = twelve().with_temperature(3.0);
    let alone = Vec::from_iter(
        (7..11).map(|seed| answer(&model, &prompt, &warm.clone().with_seed(seed)).tokens),
    );
    assert_eq!(
        std::collections::HashSet::<&Vec<u32>>::from_iter(&alone).len(),
        4
    );

    let together = model.generate(&vec![prompt; 4], &warm.with_seed(7), &mut |_, _| {}, &());
    assert_eq!(
        Vec::from_iter(together.unwrap().into_iter().map(|own| own.tokens)),
        alone
    );

    scratch.write("prompts.txt", "yes\n".repeat(4));
    let line = "generate -m chat --prompts prompts.txt -n 12 --temperature 3 --seed 7 --batch-size 3 --json";
    let printed = scratch.run(line).json();
    for (index, tokens) in alone.iter().enumerate() {
        let result = &printed["results"][index];
        assert_eq!(
            (&result["tokens"], &result["seed"]),
            (&json!(tokens), &json!(7 + index))
        );
    }
}

#[test]
fn a_models_rules_for_tokens_give_transformers_answers() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat"));
    for case in cases("decoding.jsonl") {
        scratch.write("chat/generation_config.json", case["settings"].to_string());
        let model = load(&options);
        let found = answer(&model, &list(&case["prompt"]), &model.generation_defaults());
        assert_eq!(
            found.tokens,
            list::<u32>(&case["tokens"]),
            "{}",
            case["settings"]
        );
    }

    // They give way where a schema leaves nothing else.
    let strict = json!({"min_new_tokens": 50, "no_repeat_ngram_size": 1});
    scratch.write("chat/generation_config.json", strict.to_string());
    let model = load(&options);
    let schema = SchemaCompiler::new(&model)
        .unwrap()
        .compile(&json!({"const": "ZZ"}));
    let request = Request::new(vec![1], twelve()).with_schema(&schema.unwrap());
    let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
    let answers = engine.complete(vec![request], &mut |_, _| {}, &());
    assert_eq!(answers.unwrap()[0].text, "\"ZZ\"");
}

#[test]
fn a_way_to_decode_that_we_lack_is_refused_where_it_would_apply() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("text.txt", prose(20));
    let generate = |flags: &str| scratch.run(&format!("generate -m chat -p yes -n 1 {flags}"));
    scratch.write("chat/generation_config.json", r#"{"num_beams": 4}"#);
    generate("").refused(&["num_beams", "--plain-decoding"]);
    generate("--plain-decoding").ok();
    scratch.run("perplexity -m chat --data text.txt").ok();

    scratch.write(
        "chat/generation_config.json",
        r#"{"num_beams": 1, "typical_p": 0.5}"#,
    );
    generate("").ok();
    generate("--temperature 1").refused(&["typical_p"]);
}

#[test]
fn dynamic_ntk_switches_once_to_the_planned_length() {
    let scratch = Scratch::new();
    let rope = RopeOverride::default().with_scaling(ScalingKind::Dynamic, 4.0);
    let model = load(&LoadOptions::new(scratch.model("llama")).with_rope(rope));
    for _request in 0..2 {
        let found = answer(&model, &tokens()[..10], &twelve().with_ignore_eos(true));
        let all = [found.prompt_tokens, found.tokens].concat();
        assert_close(
            &found.logprobs[..6],
            &model.decoder().log_probs(&all[..16]).unwrap()[9..],
            PARITY,
            "short",
        );
        assert_close(
            &found.logprobs[7..],
            &model.decoder().log_probs(&all).unwrap()[16..],
            PARITY,
            "long",
        );
    }
}

#[test]
fn a_long_prompt_goes_in_chunks_with_the_frequencies_of_the_whole() {
    let scratch = Scratch::new();
    let config = json!({"num_hidden_layers": 1, "sliding_window": 9, "rope_scaling": {"type": "dynamic", "factor": 2}});
    let model = load(&LoadOptions::new(scratch.model_with("mistral", &config)));
    let ids = tokens().repeat(27);
    let found = answer(&model, &ids, &twelve().with_max_tokens(1));
    let all = [ids, found.tokens].concat();
    let logits = model
        .decoder()
        .logits(&[&all], &TokenLayout::default(), None)
        .unwrap();
    let rows = values(burn::tensor::activation::log_softmax(logits, 2));
    let expected: Vec<f32> = rows
        .chunks(67)
        .zip(&all[1..])
        .map(|(row, &id)| row[id as usize])
        .collect();
    assert_close(
        &model.decoder().log_probs(&all).unwrap(),
        &expected,
        PARITY,
        "scoring",
    );
    assert_close(&found.logprobs, &expected[1079..], PARITY, "prefill");
}

#[test]
fn chat_with_its_cache_equals_starting_afresh_and_says_what_it_drops() {
    let scratch = Scratch::new();
    let notes = Notes::default();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let mut chat = Chat::new(&model, Some("no")).unwrap();
    for turn in 0..6 {
        let said = chat
            .send(&prose(2 + turn), &twelve(), &mut |_| {}, &notes)
            .unwrap();
        let seen = &chat.messages()[..chat.messages().len() - 1];
        let afresh = answer(
            &model,
            &model.tokenizer().encode_chat(seen).unwrap(),
            &twelve(),
        );
        assert_eq!((&said.tokens, &*seen[0].content), (&afresh.tokens, "no"));
        assert_close(&said.logprobs, &afresh.logprobs, PARITY, turn);
        assert!(said.prompt_tokens.len() + 12 <= 128);
    }
    assert_says(&notes.take(), &["oldest turns", "128"]);
}
