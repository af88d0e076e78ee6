//! Tool calls, from the model to the client and back.

use rotary_lm::{ChatTemplate, Conversation, Message, Role, Tokenizer, ToolCall};
use serde_json::{Value, json};

use super::scripted::{TEMPLATE, scripted};
use super::*;

pub const CALL: [&str; 3] = [
    "<tool_call>",
    "\n{\"name\": \"pay\", \"arguments\": {\"sum\": 9}}\n",
    "</tool_call>",
];

pub fn pay() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]});
    let tool = json!({"type": "function", "function": {"name": "pay", "parameters": parameters}});
    with(say("Pay."), json!({"tools": [tool], "max_tokens": 200}))
}

/// Each call of a message as its name, a space and its arguments.
pub fn calls(message: &Value) -> Vec<String> {
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let functions = calls.map(|call| &call["function"]);
    let written = |own: &Value| format!("{} {}", text(&own["name"]), text(&own["arguments"]));
    functions.map(written).collect()
}

/// A template that offers tools, says `how` to call them, and ignores a turn's calls.
fn ignoring_calls(how: &str) -> String {
    let turns = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}";
    format!("{{% if tools %}}{{{{ tools }}}} {how}{{% endif %}}{turns}")
}

#[test]
fn a_call_comes_back_as_it_was_written_where_the_template_ignores_calls() {
    let call = r#"{"name": "pay", "arguments": {"to": "Zoë", "sum": 9}}"#;
    for (how, written) in [
        ("<tool_call>", format!("<tool_call>\n{call}\n</tool_call>")),
        ("<|tool_call|>", format!("<|tool_call|>[{call}]")),
        (r#""parameters": "#, call.replace("arguments", "parameters")),
    ] {
        let template = ChatTemplate::new(&ignoring_calls(how));
        let tokenizer = Tokenizer::bytes().unwrap().with_template(template);
        let call = ToolCall::new("pay", json!({"to": "Zoë", "sum": 9}));
        let turn = Message::new(Role::Assistant, "").with_tool_call(call);
        let rendered = tokenizer.render_conversation(&Conversation::new(vec![turn]), true);
        assert_eq!(
            rendered.unwrap(),
            format!("<|im_start|>{written}<|im_end|>")
        );
    }

    let listed = [
        "<|tool_call|>",
        r#"[{"name": "pay", "arguments": {"sum": 9}}]"#,
    ];
    for script in [&CALL[..], &listed] {
        let server = Served::start_in(scripted(script, &ignoring_calls(script[0]), true), "");
        let message = server.message(&pay());
        let forced = server.message(&with(pay(), json!({"tool_choice": "required"})));
        assert_eq!([calls(&message), calls(&forced)], [[r#"pay {"sum":9}"#]; 2]);
        let result = json!({"role": "tool", "content": "paid"});
        let turns = json!([pay()["messages"][0], message, result]);
        let length = server.prompt_length(&with(pay(), json!({"messages": turns})));
        // Each tag is one token, and so is each byte of the rest.
        let added = (script.len() - 1) + script[1].len() + "paid".len() + 4;
        assert_eq!(length, server.prompt_length(&pay()) + added);
    }
}

#[test]
fn without_parallel_calls_the_answer_ends_after_the_first() {
    let second = "\n<tool_call>{\"name\": \"pay\", \"arguments\": {\"sum\": 2}}</tool_call>";
    let script = [&CALL[..], &[second]].concat();
    let server = Served::start_in(scripted(&script, TEMPLATE, false), "");
    assert_eq!(calls(&server.message(&pay())).len(), 2);
    let (_, reply) = server.ask(CHAT, &with(pay(), json!({"parallel_tool_calls": false})));
    assert_eq!(calls(&reply["choices"][0]["message"]), [r#"pay {"sum":9}"#]);
    assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");
    assert_eq!(reply["usage"]["completion_tokens"], 4);
}

#[test]
fn a_long_integer_keeps_its_digits_both_ways() {
    let digits = "89014103211118510720";
    let call = CALL[1].replace('9', digits);
    let server = Served::start_in(scripted(&[CALL[0], &call, CALL[2]], TEMPLATE, false), "");
    let message = server.message(&pay());
    assert_eq!(calls(&message), [format!(r#"pay {{"sum":{digits}}}"#)]);
    let length = |message: &Value| {
        let turns = json!([pay()["messages"][0], message]);
        server.prompt_length(&with(pay(), json!({"messages": turns})))
    };
    let short = message.to_string().replace(digits, "9").parse().unwrap();
    assert_eq!(length(&message), length(&short) + digits.len() - 1);
}

#[test]
fn a_forced_call_has_only_the_declared_arguments() {
    let inner = json!({"type": "object", "properties": {"sum": {"const": 9}}, "required": ["sum"]});
    let nested = json!({"properties": {"to": {"$ref": "#/$defs/To"}}, "required": ["to"], "$defs": {"To": inner}});
    let merged = json!({"allOf": [inner, {"properties": {"x": {"const": 1}}, "required": ["x"]}]});
    let mut open = inner.clone();
    open["additionalProperties"] = true.into();
    for (parameters, start, wanted, expected) in [
        (&inner, r#"{"sum": 9"#, r#", "x": 1}"#, r#"{"sum":9}"#),
        (
            &nested,
            r#"{"to": {"sum": 9"#,
            r#", "x": 1}}"#,
            r#"{"to":{"sum":9}}"#,
        ),
        (&json!({"type": "object"}), "{", r#""x": 1}"#, "{}"),
        (
            &merged,
            r#"{"sum": 9"#,
            r#", "x": 1}"#,
            r#"{"sum":9,"x":1}"#,
        ),
        (&open, r#"{"sum": 9"#, r#", "x": 1}"#, r#"{"sum":9,"x":1}"#),
    ] {
        let start = format!("\n{{\"name\": \"pay\", \"arguments\": {start}");
        let script = [CALL[0], &start, wanted, "}\n", CALL[2]];
        let server = Served::start_in(scripted(&script, TEMPLATE, false), "");
        let mut body = with(pay(), json!({"tool_choice": "required"}));
        body["tools"][0]["function"]["parameters"] = parameters.clone();
        assert_eq!(calls(&server.message(&body)), [format!("pay {expected}")]);
    }
}

#[test]
fn a_forced_call_repeats_no_item_of_a_set() {
    for (is_set, expected) in [(false, "[1,1]"), (true, "[1,2]")] {
        let start = "\n{\"name\": \"pay\", \"arguments\": {\"to\": [1, ";
        let script = [CALL[0], start, "1]}", "}\n", CALL[2]];
        let server = Served::start_in(scripted(&script, TEMPLATE, false), "");
        let list = json!({"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": is_set});
        let mut body = with(pay(), json!({"tool_choice": "required"}));
        body["tools"][0]["function"]["parameters"] =
            json!({"properties": {"to": list}, "required": ["to"]});
        assert_eq!(
            calls(&server.message(&body)),
            [format!(r#"pay {{"to":{expected}}}"#)]
        );
    }
}

#[test]
fn beside_a_response_format_the_answer_is_a_call_or_fits_it() {
    let schema = json!({"type": "json_object", "schema": {"const": {"paid": true}}});
    let body = with(pay(), json!({"response_format": schema}));
    let bare = "{{ tools }}{{ messages }}";
    for (script, template, is_call) in [
        (&CALL[..], TEMPLATE, true),
        (&[CALL[1].trim()], bare, true),
        (&[r#"{"paid": true}"#], TEMPLATE, false),
        (&["{\"", r#"paid": true}"#], bare, false),
    ] {
        let server = Served::start_in(scripted(script, template, false), "");
        let message = server.message(&body);
        if is_call {
            assert_eq!(calls(&message), [r#"pay {"sum":9}"#]);
        } else {
            assert_eq!(message["content"], r#"{"paid": true}"#);
        }
    }
    let server = Served::start_in(scripted(&["Paid."], TEMPLATE, false), "");
    let message = server.message(&body);
    assert_ne!(message["content"], "Paid.");
}
