//! The reasoning and the tool calls of the families that write them in ways of their own.

use rotary_lm::{ChatTemplate, Conversation, Message, Role, Tokenizer, ToolCall};
use serde_json::{Value, json};

use super::scripted::scripted;
use super::tools::{calls, pay};
use super::*;

/// A template that shows its format by `signs`, as a published one does.
fn template(signs: &str) -> String {
    let turns = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}";
    format!("{{# {signs} #}}{{{{ tools }}}}{turns}")
}

const MISTRAL: &str = "[TOOL_CALLS] [ARGS] [THINK] [/THINK]";
const GEMMA: &str = "<|tool_call> <channel|>";
/// Each family's signs, and a call to `pay` with the `sum` 9 and the `note` "a 'b'".
const CALLS: [(&str, &[&str]); 4] = [
    (
        "<tool_call> <function=",
        &[
            "<tool_call>",
            "\n<function=pay>\n<parameter=note>\na 'b'\n</parameter>\n",
            "<parameter=sum>\n9\n</parameter>\n",
            "</function>\n",
            "</tool_call>",
        ],
    ),
    (
        "<|tool_call_start|>",
        &[
            "<|tool_call_start|>",
            "[pay(note=\"a 'b'\"",
            ", sum=9",
            ")]",
            "<|tool_call_end|>",
        ],
    ),
    (
        MISTRAL,
        &[
            "[TOOL_CALLS]",
            "pay",
            "[ARGS]",
            r#"{"note": "a 'b'""#,
            r#", "sum": 9}"#,
        ],
    ),
    // A script's texts must differ, so the second quote is spelled out.
    (
        GEMMA,
        &[
            "<|tool_call>",
            "call:pay{note:<|\"|>a 'b'",
            "<|\"|>,",
            "sum:9}",
            "<tool_call|>",
        ],
    ),
];

fn pay_with(sum: Value) -> Value {
    let mut body = pay();
    let properties = json!({"note": {"type": "string"}, "payee": {"type": "string", "enum": ["Zoë"]}, "sum": sum});
    body["tools"][0]["function"]["parameters"]["properties"] = properties;
    body
}

#[test]
fn calls_are_read_and_enforced_in_each_familys_format() {
    for ((signs, script), special) in CALLS
        .into_iter()
        .flat_map(|own| [(own, false), (own, true)])
    {
        let server = Served::start_in(scripted(script, &template(signs), special), "");
        let free = pay_with(json!({"type": "integer"}));
        let mut strict = free.clone();
        strict["tools"][0]["function"]["strict"] = true.into();
        let required = json!({"tool_choice": "required"});
        let single = with(free.clone(), json!({"parallel_tool_calls": false}));
        for body in [with(free.clone(), required.clone()), free, strict, single] {
            for message in [server.message(&body), server.streamed_message(&body)] {
                assert_eq!(
                    calls(&message),
                    [r#"pay {"note":"a 'b'","sum":9}"#],
                    "{signs} {body}"
                );
                assert_eq!(message["content"], Value::Null);
            }
        }

        let mut other = with(pay(), required);
        other["tools"][0]["function"]["parameters"]["properties"]["sum"] = json!({"const": 7});
        assert_eq!(
            calls(&server.message(&other)),
            [r#"pay {"sum":7}"#],
            "{signs}"
        );
    }
}

#[test]
fn a_parameter_ends_only_before_another_one_or_the_end_of_its_call() {
    let script = [
        "<tool_call>",
        "\n<function=pay>\n<parameter=note>a</parameter>b</parameter>\n",
        "<parameter=sum>\n9\n</parameter>\n</function>\n",
        "</tool_call>",
    ];
    let server = Served::start_in(scripted(&script, &template(CALLS[0].0), false), "");
    let message = server.message(&pay_with(json!({"type": "integer"})));
    assert_eq!(
        calls(&message),
        [r#"pay {"note":"a</parameter>b","sum":9}"#]
    );
}

#[test]
fn reasoning_is_parted_from_the_answer_and_from_its_schema_by_each_familys_tags() {
    let mistral = ["[THINK]", "Two and two.", "[/THINK]", r#"{"n": 4}"#];
    let gemma = [
        "<|channel>",
        "thought",
        "\nTwo and two.\n",
        "<channel|>",
        r#"{"n": 4}"#,
    ];
    let schema = json!({"response_format": {"type": "json_object", "schema": {"const": {"n": 4}}}});
    for (signs, script) in [(MISTRAL, &mistral[..]), (GEMMA, &gemma)] {
        let server = Served::start_in(scripted(script, &template(signs), true), "");
        for body in [say("2+2?"), with(say("2+2?"), schema.clone())] {
            let body = with(body, json!({"max_tokens": 50}));
            for message in [server.message(&body), server.streamed_message(&body)] {
                assert_eq!(message["reasoning_content"], "Two and two.");
                assert_eq!(message["content"], r#"{"n": 4}"#);
            }
        }
    }
}

#[test]
fn what_a_template_ignores_is_written_as_its_model_writes_it() {
    let call = ToolCall::new("pay", json!({"to": "Zoë", "now": true, "parts": [1, 2]}));
    let calling = Message::new(Role::Assistant, "").with_tool_call(call);
    let thinking = Message::new(Role::Assistant, "<think>\nHm.\n</think>\n\nFour.");
    let in_python =
        r#"<|tool_call_start|>[pay(to="Zoë", now=True, parts=[1, 2])]<|tool_call_end|>"#;
    for (signs, turn, expected) in [
        ("List of tools: ", calling, in_python),
        (MISTRAL, thinking, "[THINK]Hm.[/THINK]Four."),
        (
            MISTRAL,
            Message::new(Role::Assistant, "End with </think>."),
            "End with </think>.",
        ),
    ] {
        let tokenizer = Tokenizer::bytes()
            .unwrap()
            .with_template(ChatTemplate::new(&template(signs)));
        let rendered = tokenizer.render_conversation(&Conversation::new(vec![turn]), false);
        assert_says(
            &rendered.unwrap(),
            &[&format!("<|im_start|>{expected}<|im_end|>")],
        );
    }
}
