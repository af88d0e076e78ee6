//! An answer's targets are what generation writes after the same prompt, up to and with the token
//! that stops it.

use std::path::Path;

use proptest::prelude::*;
use rotary_lm::{
    BatchConfig, ChatTemplate, Conversation, FinishReason, GenerateConfig, LoadOptions, Message,
    Pretrained, Record, Role, Start, TrainJob,
};
use serde_json::{Value, json};

use crate::data::dry_run;
use crate::support::*;

/// `</s>` and `<|end|>`.
const STOPS: [u32; 2] = [2, 4];
const OPENS: &str = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}";
/// As Qwen3's: only the last answer has a think block.
const THINKS_LAST: &str = "{% for m in messages %}<|turn|>{{ m.role }}\n\
    {% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}\
    {{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n\
    {% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}";
/// As DeepSeek's: the prompt opens a think block, and a finished turn has none.
const DROPS_REASONING: &str = "{% for m in messages %}<|turn|>{{ m.role }}\n\
    {{ m.content.split('</think>')[-1] }}<|end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|turn|>assistant\n<think>\n{% endif %}";
/// As Mistral's: the system turn goes with the last question, and only in a prompt.
const LATE_SYSTEM: &str = "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}Q: \
    {% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }} A:\
    {% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}";
/// Its prompt ends with a space, and its turns with no token.
const NO_END: &str = "{% for m in messages %}{{ m.role }} says {{ m.content }}\n\n{% endfor %}\
    {% if add_generation_prompt %}assistant says {% endif %}";
const NO_SYSTEM: &str = "{% for m in messages if m.role != 'system' %}<|turn|>{{ m.role }}\n\
    {{ m.content | trim }}<|end|>\n{% endfor %}";

fn template(source: &str) -> ChatTemplate {
    match source {
        "plain" | "chatml" => ChatTemplate::named(Path::new(source)).unwrap(),
        NO_SYSTEM => ChatTemplate::new(&format!("{source}{OPENS}")),
        _ => ChatTemplate::new(source),
    }
}

fn options(scratch: &Scratch, tokenizer: &str, source: Option<&str>) -> LoadOptions {
    let folder = scratch.base_model();
    let file = fixture("tokenizers").join(tokenizer).join("tokenizer.json");
    std::fs::copy(file, folder.join("tokenizer.json")).unwrap();
    let mut options = LoadOptions::new(folder);
    options.chat_template = source.map(template);
    options
}

/// The tokens before each run of targets, and that run.
fn answers(model: &Pretrained, record: Record) -> Vec<(Vec<u32>, Vec<u32>)> {
    let config = BatchConfig::new()
        .with_pack(false)
        .with_batch_size(1)
        .with_seq_len(4096);
    let mut found = Vec::new();
    for batch in model.batches(&[record], &config, &()).unwrap() {
        let mut seen = 0;
        for run in batch.targets[0].chunk_by(|a, b| a.is_some() == b.is_some()) {
            if run[0].is_some() {
                let targets = run.iter().flatten().copied().collect();
                found.push((batch.inputs[0][..=seen].to_vec(), targets));
            }
            seen += run.len();
        }
    }
    found
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn every_answer_follows_its_own_prompt_and_ends_with_one_stop(
        source in proptest::sample::select(&["plain", "chatml", THINKS_LAST, DROPS_REASONING, LATE_SYSTEM, NO_END, NO_SYSTEM][..]),
        fallback: bool,
        system: bool,
        turns in proptest::collection::vec(("[ \n]?(the|sea|say|é|,)[ sa\n]{0,3}", any::<bool>()), 1..5),
    ) {
        let scratch = Scratch::new();
        let name = if fallback { "byte-fallback" } else { "byte-level" };
        let model = load(&options(&scratch, name, Some(source)));
        let tokenizer = model.tokenizer();
        let system = system && source != NO_SYSTEM;
        let mut messages = Vec::from_iter(system.then(|| Message::new(Role::System, "no")));
        let mut expected = Vec::new();
        for (index, (text, context_only)) in turns.iter().enumerate() {
            messages.push(Message::new(Role::User, format!("{index}{text}")));
            let mut answer = Message::new(Role::Assistant, text);
            answer.context_only = *context_only && index > 0;
            if !answer.context_only {
                expected.push((tokenizer.encode_chat(&messages).unwrap(), text));
            }
            messages.push(answer);
        }

        let found = answers(&model, Record::chat(messages));
        prop_assert_eq!(found.len(), expected.len());
        for (prompt, text) in expected {
            let (_, targets) = found.iter().find(|(before, _)| *before == prompt).expect("the prompt");
            let stop = targets.iter().position(|id| STOPS.contains(id));
            prop_assert_eq!(stop, Some(targets.len() - 1));
            let whole = tokenizer.decode(&[&prompt[..], targets].concat()).unwrap();
            let written = whole.strip_prefix(&tokenizer.decode(&prompt).unwrap()).unwrap();
            let wanted = match source {
                THINKS_LAST => format!("<think>\n\n</think>\n\n{text}"),
                DROPS_REASONING => format!("\n</think>\n\n{}", text.trim_start()),
                NO_SYSTEM => text.trim().to_owned(),
                _ => text.clone(),
            };
            prop_assert_eq!(written, wanted);
        }
    }
}

fn chat(turns: &[(&str, &str)]) -> Value {
    let turn = |(role, content): &(&str, &str)| json!({"role": role, "content": content});
    json!({"messages": Vec::from_iter(turns.iter().map(turn))})
}

/// The record with its targets marked, and the notes.
fn shown(tokenizer: &str, source: Option<&str>, record: &Value) -> (String, String) {
    let scratch = Scratch::new();
    let data = scratch.write("a.jsonl", record.to_string());
    dry_run(options(&scratch, tokenizer, source), &data, 400)
}

#[track_caller]
fn assert_left_out(source: &str, record: &Value, what: &str) {
    let scratch = Scratch::new();
    let model = load(&options(&scratch, "byte-level", Some(source)));
    let records = [Record::from_json(record.clone()).unwrap()];
    let batches = model.batches(&records, &BatchConfig::new(), &());
    assert_refused(batches, &["leaves out", what, "`chat_template`"]);
}

#[test]
fn reasoning_is_learnt_where_the_prompt_allows_it_and_refused_where_not() {
    let opening = "<|turn|>user\nq<|end|>\n<|turn|>assistant\n";
    let inline = chat(&[("user", "q"), ("assistant", "<think>\nhm\n</think>\n\nyes")]);
    let mut apart = chat(&[("user", "q"), ("assistant", "yes")]);
    apart["messages"][1]["reasoning_content"] = "hm".into();
    let mut repeated = apart.clone();
    repeated["messages"][1]["reasoning_content"] = "yes".into();
    let mut switched_off = apart.clone();
    switched_off["chat_template_kwargs"] = json!({"enable_thinking": false});
    for (source, record, expected) in [
        (THINKS_LAST, &apart, "«<think>\nhm\n</think>\n\nyes<|end|>»"),
        (
            DROPS_REASONING,
            &inline,
            "<think>\n«hm\n</think>\n\nyes<|end|>»",
        ),
        (
            DROPS_REASONING,
            &apart,
            "<think>\n«hm\n</think>\n\nyes<|end|>»",
        ),
    ] {
        let (example, _) = shown("byte-level", Some(source), record);
        assert_eq!(example, format!("{opening}{expected}"));
    }
    assert_left_out(THINKS_LAST, &switched_off, "reasoning");
    assert_left_out(NO_SYSTEM, &repeated, "reasoning");
    assert_left_out(NO_SYSTEM, &apart, "reasoning");
}

#[test]
fn a_system_turn_is_kept_or_the_record_is_refused() {
    let record = chat(&[("system", "no"), ("user", "q"), ("assistant", "yes")]);
    let (example, _) = shown("byte-level", Some(LATE_SYSTEM), &record);
    assert_eq!(example, "Q: no q A:«yes</s>»");
    assert_left_out(NO_SYSTEM, &record, "system turn");
}

#[test]
fn start_and_end_tokens_come_once_and_spaces_are_as_in_the_joined_text() {
    for (record, expected) in [
        (json!({"text": "<s>the sea</s>"}), "<s>«the sea</s>»"),
        (
            json!({"prompt": "<s>say", "completion": " no</s>"}),
            "<s>say« no</s>»",
        ),
    ] {
        assert_eq!(shown("byte-level", None, &record).0, expected);
    }
    let scratch = Scratch::new();
    let model = load(&options(&scratch, "byte-fallback", None));
    let (prompt, targets) = &answers(&model, Record::pair("say:", " the"))[0];
    let joined = model.tokenizer().encode("say: the").unwrap();
    assert_eq!([&prompt[..], targets].concat(), [joined, vec![2]].concat());

    // The text that generation adds to a prompt makes the text of all the tokens.
    for seed in 0..40 {
        let config = GenerateConfig::new()
            .with_temperature(99.0)
            .with_top_k(290)
            .with_seed(seed);
        let answer = model.generate(
            std::slice::from_ref(prompt),
            &config.with_max_tokens(1),
            &mut |_, _| {},
            &(),
        );
        let answer = answer.unwrap().remove(0);
        if answer.tokens[0] > 260 {
            let whole = model
                .tokenizer()
                .decode(&[&prompt[..], &answer.tokens].concat());
            assert_eq!(format!("say:{}", answer.text), whole.unwrap());
        }
    }
    let mut stream = rotary_lm::TextStream::continuing(model.tokenizer()).unwrap();
    assert_eq!(stream.push(targets[0]).unwrap(), " the");
}

#[test]
fn a_special_token_in_a_turn_is_a_control_token_with_a_note() {
    let record = chat(&[("user", "q"), ("assistant", "a <|end|> b")]);
    let (example, notes) = shown("byte-level", Some(NO_SYSTEM), &record);
    assert!(example.ends_with("«a <|end|> b<|end|>»"), "{example}");
    assert_says(&notes, &["spells a special token"]);
}

#[test]
fn tools_in_either_form_go_through_the_template_or_are_refused() {
    let function = json!({"name": "tide"});
    let call = json!({"name": "tide", "arguments": "{\"at\": 5}"});
    let open_ai = json!({"tools": [{"type": "function", "function": function}], "messages": [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "1", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "high"},
        {"role": "assistant", "content": "yes"},
    ]});
    let share_gpt = json!({"tools": json!([function]).to_string(), "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": r#"{"name": "tide", "arguments": {"at": 5}}"#},
        {"from": "observation", "value": "high"},
        {"from": "gpt", "value": "yes"},
    ]});
    let expected = "<s>### Tools:\n{\"type\": \"function\", \"function\": {\"name\": \"tide\"}}\n\n### User:\nq\n\n\
        ### Assistant:\n«<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"at\": 5}}\n</tool_call></s>»\
        ### Tool:\nhigh\n\n### Assistant:\n«yes</s>»";
    let scratch = Scratch::new();
    let without_tools = load(&options(&scratch, "byte-level", Some(NO_SYSTEM)));
    for record in [open_ai, share_gpt] {
        assert_eq!(shown("byte-level", Some("plain"), &record).0, expected);
        let records = [Record::from_json(record).unwrap()];
        let batches = without_tools.batches(&records, &BatchConfig::new(), &());
        assert_refused(batches, &["leaves out this conversation's tools", "chatml"]);
    }
}

/// A long chat is rendered in part where that gives the same text.
#[test]
fn every_prompt_of_a_long_chat_is_that_of_generation() {
    let numbered = "{% for m in messages %}{{ loop.index }}{{ m.content }}<|end|>{% endfor %}";
    let counted =
        "{{ messages | length // 100 }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    for source in ["plain", NO_SYSTEM, LATE_SYSTEM, numbered, counted] {
        let scratch = Scratch::new();
        let model = load(&options(&scratch, "byte-level", Some(source)));
        let turn = |index: usize| {
            Message::new(
                [Role::User, Role::Assistant][index % 2],
                ["a", "a", "s"][index % 3],
            )
        };
        let system = (source != NO_SYSTEM).then(|| Message::new(Role::System, "no"));
        let mut messages = Vec::from_iter(system);
        let first_answer = messages.len() + 1;
        messages.extend((0..140).map(turn));
        let mut found = answers(&model, Record::chat(messages.clone()));
        found.sort_by_key(|(prompt, _)| prompt.len());
        assert_eq!(found.len(), 70);
        for (index, (prompt, _)) in found.iter().enumerate() {
            let expected = model
                .tokenizer()
                .encode_chat(&messages[..2 * index + first_answer]);
            assert!(
                *prompt == expected.unwrap(),
                "answer {index} under {source}"
            );
        }
    }
}

#[test]
fn only_the_turns_that_fit_are_rendered() {
    let scratch = Scratch::new();
    let source = "{{ raise_exception('too far') if messages | length > 50 }}\
        {% for m in messages %}{{ m.content }}<|end|>{% endfor %}";
    let model = load(&options(&scratch, "byte-level", Some(source)));
    let turn = |index: usize| Message::new([Role::User, Role::Assistant][index % 2], "a");
    let record = Record::conversation(Conversation::new((0..4000).map(turn).collect()));
    let config = BatchConfig::new().with_skip_longer_than(Some(40));
    let batches = model.batches(&[record, Record::pair("a", "a")], &config, &());
    assert_eq!(batches.unwrap()[0].target_count, 2);
}

/// The base model's own end token is `</s>`, and its template ends turns with `<|end|>`.
#[test]
fn an_adapter_learns_to_stop_where_the_template_does_and_its_folder_says_so() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model_with("chat", &json!({"eos_token_id": 2})));
    assert_eq!(load(&options).untrained_tokens(), [3, 4]);
    let records = vec![Record::pair("say", "yes"); 2];
    let mut job =
        TrainJob::from_records(Start::Lora(options.clone()), records, scratch.path("out"));
    job.config.training.steps = Some(40);
    job.config.training.lr = Some(0.03);
    job.run(&device(), &()).unwrap();
    let saved = |name: &str| read_json(scratch.path(name));
    assert_eq!(
        saved("out/adapter_config.json")["trainable_token_indices"],
        json!([3, 4])
    );
    assert_eq!(
        saved("out/generation_config.json")["eos_token_id"],
        json!([2, 4])
    );

    let model = load(&options.with_adapter(&job.out));
    model.save(scratch.path("merged"), None).unwrap();
    assert_eq!(
        saved("merged/generation_config.json")["eos_token_id"],
        json!([2, 4])
    );
    let prompt = model.prompt("say", None).unwrap();
    let answer = model.generate(&[prompt], &GenerateConfig::new(), &mut |_, _| {}, &());
    let answer = answer.unwrap().remove(0);
    assert_eq!(
        (&*answer.text, answer.finish_reason),
        ("yes", FinishReason::Stop)
    );
    assert_eq!(answer.tokens.last(), Some(&4));
}
