//! Reasoning is no part of the answer: not of its content, its tool calls or its JSON.

use proptest::prelude::*;
use rotary_lm::{ReasoningParser, Tokenizer};
use serde_json::{Value, json};

use super::scripted::{TEMPLATE, scripted};
use super::tools::{CALL, calls, pay};
use super::*;

const REJECTED: &str = "I could write <tool_call>\n{\"name\": \"pay\", \"arguments\": {\"sum\": 900}}\n</tool_call> but no.";

/// A script that reasons and then writes `answer`, for each way in which tags are written.
fn reasoners(thought: &str, answer: &[&str]) -> Vec<Scratch> {
    let opened = format!("{TEMPLATE}<think>\n{{{{ '' }}}}");
    let thought = format!("\n{thought}\n");
    let with = |opening: &[&str], closing: &[&str], template: &str, special: bool| {
        let script = [opening, &[thought.as_str()], closing, &["\n\n"], answer];
        scripted(&script.concat(), template, special)
    };
    vec![
        with(&["<think>"], &["</think>"], TEMPLATE, false),
        with(&["<think>"], &["</think>"], TEMPLATE, true),
        with(&["<th", "ink>"], &["</", "think>"], TEMPLATE, false),
        with(&[], &["</think>"], &opened, false),
    ]
}

#[test]
fn a_call_inside_the_reasoning_is_not_made() {
    for scratch in reasoners(REJECTED, &CALL) {
        let server = Served::start_in(scratch, "");
        let mut strict = pay();
        strict["tools"][0]["function"]["strict"] = true.into();
        for body in [
            pay(),
            with(pay(), json!({"parallel_tool_calls": false})),
            with(pay(), json!({"tool_choice": "required"})),
            strict,
        ] {
            for message in [server.message(&body), server.streamed_message(&body)] {
                assert_eq!(calls(&message), [r#"pay {"sum":9}"#], "{body}");
                assert_eq!(message["reasoning_content"], REJECTED);
                assert_eq!(message["content"], Value::Null);
            }
        }
    }
}

#[test]
fn a_schema_holds_from_the_end_of_the_reasoning() {
    let schema = json!({"type": "object", "properties": {"n": {"const": 4}}, "required": ["n"]});
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "max_tokens": 250});
    for answer in [r#"{"n": 4}"#, r#"{"n": 4, "x": 1}"#, "It is four."] {
        for scratch in reasoners("Two and two.", &[answer]) {
            scratch.write("schema.json", schema.to_string());
            let generated =
                scratch.run("generate -m chat -p 2+2? --json-schema schema.json --json");
            let generated = generated.json();
            assert_says(text(&generated["text"]), &["Two and two.\n</think>"]);
            let server = Served::start_in(scratch, "");
            let message = server.message(&with(say("2+2?"), format.clone()));
            for parts in [generated, message] {
                assert_eq!(parts["reasoning_content"], "Two and two.");
                let content: Value = text(&parts["content"]).parse().unwrap();
                assert_eq!(content, json!({"n": 4}));
            }
            let raw = with(json!({"prompt": "2+2?"}), format.clone());
            let (_, reply) = server.ask(TEXT, &raw);
            assert!(text(&reply["choices"][0]["text"]).starts_with('{'));
        }
    }
}

#[test]
fn a_model_that_would_stop_inside_its_reasoning_must_still_answer() {
    let server = Served::start_in(scripted(&["<think>", "Hm."], TEMPLATE, false), "");
    let schema = json!({"type": "json_object", "schema": {"const": "yes"}});
    let message = server.message(&with(
        say("a"),
        json!({"response_format": schema, "max_tokens": 40}),
    ));
    assert_eq!(message["reasoning_content"], "Hm.");
    assert_eq!(message["content"], "\"yes\"");

    let message = server.message(&say("a"));
    assert_eq!(message["reasoning_content"], "Hm.");
    assert_eq!(message["content"], "");
}

#[test]
fn each_way_to_switch_reasoning_off_reaches_the_template() {
    let server = Served::start_in(scripted(&["Yes."], TEMPLATE, false), "");
    let usual = server.prompt_length(&say("a"));
    for (switch, added) in [
        (
            json!({"reasoning_effort": "none"}),
            "<think>\n\n</think>\n\n",
        ),
        (json!({"enable_thinking": false}), "<think>\n\n</think>\n\n"),
        (json!({"reasoning_effort": "high"}), ""),
    ] {
        let length = server.prompt_length(&with(say("a"), switch));
        assert_eq!(length, usual + added.len());
    }
    let misspelt = json!({"chat_template_kwargs": {"enable_thinkng": false}});
    let (_, reply) = server.ask(CHAT, &with(say("a"), misspelt));
    assert_says(text(&reply["error"]["message"]), &["enable_thinking"]);
}

#[test]
fn a_template_can_drop_the_reasoning_of_an_earlier_answer() {
    let scratch = scripted(&["<think>", "</think>"], TEMPLATE, false);
    let server = Served::start_in(scratch, "");
    let length = |earlier: &str| {
        let turns = [("user", "a"), ("assistant", earlier), ("user", "b")];
        let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
        server.prompt_length(&json!({"messages": turns}))
    };
    assert_eq!(length("hmm hmm</think>Cod."), length("Cod."));
    assert_eq!(length("<think>hmm</think>Cod."), length("Cod."));
    assert_eq!(length("<|im_end|>"), length("0123456789"));
}

#[test]
fn an_evaluation_waits_for_reasoning_that_its_records_do_not_foresee() {
    let thoughts = Vec::from_iter((0..70).map(|index| format!(" s{index}")));
    let mut script = vec!["<think>"];
    script.extend(thoughts.iter().map(String::as_str));
    script.extend(["</think>", "4."]);
    let scratch = scripted(&script, TEMPLATE, true);
    scratch.write("sums.jsonl", r#"{"prompt": "2+2?", "completion": "4."}"#);
    let score = |flags: &str| {
        let line = format!("evaluate -m chat --data sums.jsonl --json {flags}");
        scratch.run(&line).json()["exact_match"].clone()
    };
    assert_eq!([score(""), score("--max-tokens 64")], [1.0, 0.0]);
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn the_parts_do_not_depend_on_how_the_text_arrives(
        thought in "([aé<]|</th| \n[aé]){1,8}",
        answer in "([bé<]|<think>|</think>| \n){0,6}",
        opening in "\n?(<think>)?\n?",
        cuts in prop::collection::vec(1..9usize, 1..5),
    ) {
        let tokenizer = Tokenizer::bytes().unwrap();
        let prompt = if opening.contains('<') { "a" } else { "a<think>\n" };
        let mut parser = ReasoningParser::new(&tokenizer, &tokenizer.encode(prompt).unwrap()).unwrap();
        let whole = format!("{opening}{thought}\n</think>\n\n{answer}");
        let mut rest = &whole[..];
        let mut parts = Vec::new();
        for cut in cuts.iter().cycle().take(whole.len()) {
            let piece;
            (piece, rest) = rest.split_at(rest.ceil_char_boundary(rest.len().min(*cut)));
            parts.push(parser.push(piece));
        }
        parts.push(parser.finish(""));
        let reasoning: String = parts.iter().map(|part| &part.reasoning[..]).collect();
        let content: String = parts.iter().map(|part| &part.content[..]).collect();
        prop_assert_eq!((&reasoning[..], &content[..]), (thought.trim(), answer.trim_start()));
    }
}
