//! Conversations that are saved with their cache, and replies that are cancelled.

use hexquant_core::artifact::Artifact;
use hexquant_core::backend::gpu::Tiling;
use hexquant_core::io::MemoryFile;
use hexquant_core::runtime::{Conversation, Generation, Reply, Request, Saved, Simulator, Step};
use hexquant_core::text::Tokenizer;
use hexquant_core::{BUILD, Result};
use pollster::block_on;
use serde_json::json;

use crate::speakers::*;
use crate::support::*;

const CONTEXT: usize = 256;

fn run(
    conversation: &mut Conversation,
    generation: &mut Generation,
    model: &mut dyn Step,
) -> Reply {
    conversation.resume(generation, model);
    let reply = block_on(generation.stream(model, |_| true)).unwrap();
    conversation.record_cache(generation);
    reply
}

fn answer(conversation: &mut Conversation, tokenizer: &Tokenizer, model: &mut dyn Step) -> Reply {
    let request = request(json!({ "maxTokens": 5, "logprobs": 3 }));
    let mut generation = conversation.ask(tokenizer, CONTEXT, &request).unwrap();
    let reply = run(conversation, &mut generation, model);
    conversation.record(&request, &generation);
    reply
}

fn read(bytes: &[u8], model_id: &str) -> Result<Saved> {
    block_on(Saved::read(&*MemoryFile::new("a.chat", bytes), model_id))
}

fn saved_system_prompt(artifact: &Artifact, system: &str, model: &mut dyn Step) -> Vec<u8> {
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let mut conversation = Conversation::new(Some(system));
    let mut generation = conversation
        .prepare(&tokenizer, &Request::default())
        .unwrap();
    run(&mut conversation, &mut generation, model);
    block_on(conversation.save(&artifact.id, model))
        .unwrap()
        .to_bytes()
}

#[test]
fn a_restored_system_prompt_gives_the_same_reply_without_running_again() {
    let system = "Be brief. ".repeat(20);
    for (model, kv, backend) in [
        ("tied", "int8", cpu()),
        ("tied", "int16", cpu()),
        ("tied", "int8-per-token", gpu(Tiling::Registers)),
        ("lfm2", "int8", gpu(Tiling::Registers)),
    ] {
        let artifact = quantized(
            &tiny(model),
            &quick(&format!("extends = \"16a8w\"\ndefault.kv = \"{kv}\"")),
        );
        let tokenizer = block_on(artifact.tokenizer()).unwrap();
        let load = |context| block_on(Simulator::new(backend.clone(), &artifact, context)).unwrap();
        let expected = answer(
            &mut Conversation::new(Some(&system)),
            &tokenizer,
            &mut load(CONTEXT),
        );

        let bytes = saved_system_prompt(&artifact, &system, &mut load(CONTEXT - 33));
        let mut model = load(CONTEXT);
        let mut conversation = Conversation::default();
        let len = conversation
            .restore(read(&bytes, &artifact.id).unwrap(), &mut model)
            .unwrap();
        let reply = answer(&mut conversation, &tokenizer, &mut model);
        assert_eq!(
            (&reply.text, &reply.logprobs),
            (&expected.text, &expected.logprobs),
            "{kv}"
        );
        assert_eq!(reply.cached_tokens, len);
        assert!(reply.prompt_tokens - len < 20 && len > 100, "{reply:?}");
    }
}

#[test]
fn a_file_that_does_not_belong_is_refused_and_another_builds_keeps_its_messages() {
    let artifact = quantized(&tiny("tied"), &quick("16a8w"));
    let tokenizer = block_on(artifact.tokenizer()).unwrap();
    let load = |context| block_on(Simulator::new(cpu(), &artifact, context)).unwrap();
    let system = "Be brief. ".repeat(9);
    let bytes = saved_system_prompt(&artifact, &system, &mut load(CONTEXT));

    assert_refused(read(&bytes, "another"), &["a.chat", "another model"]);
    assert_refused(read(b"{}", &artifact.id), &["not a saved conversation"]);
    assert_refused(read(&bytes[..bytes.len() - 1], &artifact.id), &["damaged"]);
    let too_short =
        Conversation::default().restore(read(&bytes, &artifact.id).unwrap(), &mut load(8));
    assert_refused(too_short, &["the context holds 8"]);

    let mut older = bytes.clone();
    replace_bytes(&mut older, BUILD, &"0".repeat(BUILD.len()));
    let checksum_start = older.iter().position(|&byte| byte == b'\n').unwrap() + 1;
    let (checksum, body) = older[checksum_start..].split_at_mut(16);
    checksum.copy_from_slice(hexquant_core::checksum::checksum(body).as_bytes());
    let mut model = load(CONTEXT);
    let mut conversation = Conversation::default();
    let len = conversation.restore(read(&older, &artifact.id).unwrap(), &mut model);
    assert_eq!(len.unwrap(), 0);
    let reply = answer(&mut conversation, &tokenizer, &mut model);
    let expected = answer(
        &mut Conversation::new(Some(&system)),
        &tokenizer,
        &mut model,
    );
    assert_eq!(reply.logprobs, expected.logprobs);
}

#[test]
fn a_long_prompt_is_cancelled_within_one_step_and_its_work_is_kept() {
    let tokenizer = speaking(PLAIN);
    let messages = json!([{ "role": "user", "content": "Go on. ".repeat(200) }]);
    let request = request(json!({ "messages": messages, "maxTokens": 1 }));
    let mut model = babbler(0);
    let mut conversation = Conversation::default();

    let mut generation = conversation.ask_apart(&tokenizer, &request).unwrap();
    let cancelled = block_on(generation.stream(&mut model, |_| false)).unwrap();
    conversation.record_cache(&generation);
    assert_eq!((cancelled.stop_reason, cancelled.tokens), (None, 0));
    assert_eq!(model.step_lens, [model.width()]);

    let mut generation = conversation.ask_apart(&tokenizer, &request).unwrap();
    let reply = run(&mut conversation, &mut generation, &mut model);
    assert_eq!(model.tokens_run, reply.prompt_tokens);
}
