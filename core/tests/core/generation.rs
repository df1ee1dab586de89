//! Sampling, guessing ahead and conversations, over a model that only records what it is asked.

use async_trait::async_trait;
use hexquant_core::Result;
use hexquant_core::runtime::{
    Conversation, Generation, GenerationOptions, Logits, Step, StopReason,
};
use hexquant_core::text::Tokenizer;
use pollster::block_on;

use crate::support::*;

const END: u32 = 1;

/// Its logits follow from all that its cache holds, so a stale or missing position changes them.
struct Scripted {
    cache: Vec<u32>,
    context: usize,
    tokens_run: usize,
    logits: fn(&[u32]) -> Vec<f32>,
}

#[async_trait(?Send)]
impl Step for Scripted {
    fn context(&self) -> usize {
        self.context
    }

    async fn step(&mut self, position: usize, tokens: &[u32], wanted: Logits) -> Result<Vec<f32>> {
        assert!(position <= self.cache.len() && position + tokens.len() <= self.context);
        self.cache.splice(position.., tokens.iter().copied());
        self.tokens_run += tokens.len();
        let first = if wanted == Logits::All {
            position + 1
        } else {
            self.cache.len()
        };
        Ok((first..=self.cache.len())
            .flat_map(|end| (self.logits)(&self.cache[..end]))
            .collect())
    }
}

fn scripted(context: usize, logits: fn(&[u32]) -> Vec<f32>) -> Scripted {
    Scripted {
        cache: Vec::new(),
        context,
        tokens_run: 0,
        logits,
    }
}

/// Mostly a cycle of seven tokens, which slips now and then.
fn cycle(cache: &[u32]) -> Vec<f32> {
    let slip = u32::from(cache.iter().sum::<u32>() % 11 == 0);
    (0..200)
        .map(|token| {
            if token == 70 + (cache[cache.len() - 1] + 1 + slip) % 7 {
                9.0
            } else {
                0.0
            }
        })
        .collect()
}

fn tokenizer() -> Tokenizer {
    block_on(Tokenizer::read(&tiny("tied"))).unwrap()
}

fn finish(generation: &mut Generation, model: &mut Scripted) -> String {
    std::iter::from_fn(|| block_on(generation.next(model)).unwrap()).collect()
}

#[test]
fn guessing_changes_no_token_and_saves_steps() {
    for (context, temperature) in [(500, 0.0), (500, 0.9), (41, 0.0)] {
        let [plain, guessing] = [0, 31].map(|speculate| {
            let options = GenerationOptions {
                max_tokens: 90,
                temperature: Some(temperature),
                repetition_penalty: Some(1.1),
                speculate: Some(speculate),
                ..Default::default()
            };
            let mut generation = Generation::new(&tokenizer(), vec![70, 71, 72], options).unwrap();
            (
                finish(&mut generation, &mut scripted(context, cycle)),
                generation.stop_reason,
                generation.steps(),
            )
        });
        assert_eq!((&plain.0, plain.1), (&guessing.0, guessing.1));
        assert_eq!(
            plain.1,
            Some(if context == 41 {
                StopReason::ContextFull
            } else {
                StopReason::MaxTokens
            })
        );
        assert!(
            3 * guessing.2 < 2 * plain.2,
            "{} steps against {}",
            guessing.2,
            plain.2
        );
    }
}

#[test]
fn top_k_and_top_p_draw_from_the_likeliest_in_proportion() {
    fn four(_: &[u32]) -> Vec<f32> {
        let mut logits = vec![-30.0; 200];
        [(150, 0.5_f32), (70, 0.3), (199, 0.15), (71, 0.05)]
            .into_iter()
            .for_each(|(token, share)| logits[token] = share.ln());
        logits
    }
    for (top_k, top_p, min_p, expected) in [
        (0, 1.0, 0.0, [0.5, 0.3, 0.15, 0.05]),
        (2, 1.0, 0.0, [0.625, 0.375, 0.0, 0.0]),
        (0, 1.0, 0.5, [0.625, 0.375, 0.0, 0.0]),
        (0, 0.9, 0.0, [0.526, 0.316, 0.158, 0.0]),
        (3, 0.5, 0.0, [1.0, 0.0, 0.0, 0.0]),
    ] {
        let options = GenerationOptions {
            max_tokens: 4000,
            temperature: Some(1.0),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(min_p),
            ..Default::default()
        };
        let mut model = scripted(5000, four);
        finish(
            &mut Generation::new(&tokenizer(), vec![80], options).unwrap(),
            &mut model,
        );
        for (token, expected) in [150, 70, 199, 71].into_iter().zip(expected) {
            let share = model.cache.iter().filter(|&&drawn| drawn == token).count() as f32 / 4000.0;
            assert!(
                (share - expected).abs() < 0.03 && (share == 0.0) == (expected == 0.0),
                "{top_k}, {top_p}: {token} at {share}"
            );
        }
    }
}

#[test]
fn a_conversation_runs_only_what_is_new_and_forgets_its_oldest_turns() {
    let (tokenizer, mut model, mut conversation) = (
        tokenizer(),
        scripted(256, cycle),
        Conversation::new(Some("Be brief.")),
    );
    let options = GenerationOptions {
        max_tokens: 8,
        ..Default::default()
    };
    let mut turns = Vec::new();
    for _ in 0..9 {
        let ((mut generation, forgotten), before) = (
            conversation
                .ask(&tokenizer, 256, "And then?", options)
                .unwrap(),
            model.tokens_run,
        );
        let answer = finish(&mut generation, &mut model);
        conversation.record(&generation, "And then?", &answer);
        assert_eq!(generation.stop_reason, Some(StopReason::MaxTokens));
        turns.push((forgotten, model.tokens_run - before, model.cache.len()));
    }
    assert!(turns[2].0 == 0 && 2 * turns[2].1 < turns[2].2, "{turns:?}");
    assert!(turns.iter().any(|turn| turn.0 > 1), "{turns:?}");
    assert_refused(
        conversation.ask(&tokenizer, 256, &"Far too long. ".repeat(99), options),
        &["the context holds 256"],
    );
}

#[test]
fn a_long_system_prompt_leaves_the_conversation_what_room_there_is() {
    let tokenizer = tokenizer();
    let system = "Be brief. ".repeat(90);
    let context = tokenizer.encode(&system).unwrap().len() + 240;
    let mut model = scripted(context, |_| {
        Vec::from_iter((0..200).map(|token| f32::from(token == END)))
    });
    let mut conversation = Conversation::new(Some(&system));
    let mut remembered: Vec<usize> = Vec::new();
    for _ in 0..12 {
        let (mut generation, forgotten) = conversation
            .ask(
                &tokenizer,
                context,
                "And then?",
                GenerationOptions::default(),
            )
            .unwrap();
        finish(&mut generation, &mut model);
        conversation.record(&generation, "And then?", "More.");
        remembered.push(remembered.last().map_or(0, |last| last + 1 - forgotten));
    }
    assert!(
        remembered[3] == 3 && remembered[11] < 11 && !remembered[1..].contains(&0),
        "{remembered:?}"
    );
}

#[test]
fn stray_bytes_do_not_end_a_reply() {
    let (tokenizer, mut text) = (
        block_on(Tokenizer::read(&tiny("mistral"))).unwrap(),
        String::new(),
    );
    for seed in 0..8 {
        let options = GenerationOptions {
            temperature: Some(1.0),
            seed,
            ..GenerationOptions::default()
        };
        let mut generation = Generation::new(&tokenizer, vec![300], options).unwrap();
        let mut model = scripted(512, |_| vec![0.0; 340]);
        while let Some(piece) = block_on(generation.next(&mut model)).unwrap() {
            text += &piece;
        }
    }
    assert!(text.contains(char::REPLACEMENT_CHARACTER));
}
