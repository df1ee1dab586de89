//! `hexquant run` and `hexquant chat`.

use std::io::{BufRead, IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use hexquant_core::runtime::{Generation, GenerationOptions, StopReason};
use hexquant_core::text::Message;
use hexquant_core::{ErrorKind, Result, ensure, error};
use hexquant_qnn::{Model, Reply};

use crate::arguments::Target;
use crate::terminal::{note, print_if_read};

#[derive(Args)]
pub struct ChatArguments {
    /// A .hexq file, or a compiled folder
    artifact: PathBuf,
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in a reply
    #[arg(long, default_value_t = 256, value_name = "N")]
    max_tokens: usize,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Draw only from this many likeliest tokens. 0 is all [default: the model's]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw only from the likeliest tokens that together have this probability [default: the model's]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw only from tokens that are at least this share as likely as the likeliest [default: the model's]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes the tokens that have come already less likely [default: the model's]
    #[arg(long, value_name = "R")]
    repetition_penalty: Option<f32>,
    /// Ask a model that can think aloud to answer at once
    #[arg(long)]
    no_think: bool,
    /// For sampling at a temperature above 0
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The most tokens to guess ahead [default: a prefill step's on the HTP, and none in the simulator]
    #[arg(long, value_name = "N")]
    speculate: Option<usize>,
    /// The tokens that the cache holds [default: 2048, more for a long prompt, or a compiled folder's own]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    common: ChatArguments,
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
}

impl ChatArguments {
    fn open(&self) -> Result<(Model, GenerationOptions)> {
        let options = GenerationOptions {
            max_tokens: self.max_tokens,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed,
            no_think: self.no_think,
            speculate: self.speculate,
        };
        options.validate()?;
        Ok((self.target.open(&self.artifact, self.context)?, options))
    }
}

fn announce(model: &mut Model) {
    let compiles = model.htp().is_some() && !model.is_compiled();
    let wait = if compiles {
        ". The first time, compiling takes a while."
    } else {
        ""
    };
    note(&format!("Running on {}{wait}", model.device_name()));
    give_notices(model);
}

fn give_notices(model: &mut Model) {
    model.take_notices().iter().for_each(|notice| note(notice));
}

/// Prints a reply as `stream` makes it, and then its figures. Says whether anyone still reads.
fn show(stream: impl FnOnce(&mut dyn FnMut(&str) -> bool) -> Result<Reply>) -> Result<bool> {
    let mut printed = Ok(true);
    let reply = stream(&mut |text| {
        printed = print_if_read(text);
        matches!(printed, Ok(true))
    })?;
    let is_read = printed? && print_if_read("\n")?;
    let Reply {
        tokens,
        steps,
        forgotten,
        time_to_first_token,
        tokens_per_second,
        ..
    } = reply;
    let ending = match reply.stop_reason {
        Some(StopReason::MaxTokens) => ", stopped by --max-tokens",
        Some(StopReason::ContextFull) => ", stopped because the context is full",
        _ => "",
    };
    let first = time_to_first_token.as_secs_f32();
    note(&format!(
        "{tokens} tokens in {steps} steps: the first after {first:.2} s, then {tokens_per_second:.1} a second{ending}"
    ));
    if forgotten > 0 {
        note(&format!(
            "The context was full, so the oldest exchanges were forgotten: {forgotten} of them."
        ));
    }
    Ok(is_read)
}

pub async fn run(
    RunArguments {
        common,
        prompt,
        raw,
    }: RunArguments,
) -> Result<()> {
    let (mut model, options) = common.open()?;
    let tokenizer = model.artifact.tokenizer().await?;
    let system = common.system.map(|system| Message::new("system", &system));
    let messages: Vec<_> = system
        .into_iter()
        .chain([Message::new("user", &prompt)])
        .collect();
    let prompt = if raw {
        tokenizer.encode_document(&prompt)?
    } else {
        tokenizer.encode_chat(&messages, &options.chat())?
    };
    let (len, mut generation) = (prompt.len(), Generation::new(&tokenizer, prompt, options)?);
    let needed = generation.context_needed(model.artifact.plan.config.max_positions())?;
    announce(&mut model);
    let mut step = model.language_for_reply(len, needed)?;
    give_notices(&mut model);
    let context = step.context();
    ensure!(
        len <= context,
        Input,
        "the prompt has {len} tokens, and the context holds {context}. Shorten it, or use a longer context."
    );
    show(|on_text| Reply::stream(&mut generation, &mut *step, on_text)).map(drop)
}

pub fn chat(arguments: ChatArguments) -> Result<()> {
    let (mut model, mut options) = arguments.open()?;
    announce(&mut model);
    let (mut chat, mut input) = (
        model.chat(arguments.system.as_deref())?,
        std::io::stdin().lock(),
    );
    give_notices(&mut model);
    let interactive = input.is_terminal();
    if interactive {
        note("Type a message. /reset starts again, and /quit ends.");
    }
    loop {
        if interactive {
            _ = write!(std::io::stderr(), "\n> ");
        }
        let mut line = String::new();
        let read = input
            .read_line(&mut line)
            .map_err(|cause| error!(Input, "the message can't be read: {cause}"))?;
        match line.trim_start_matches('\u{feff}').trim() {
            _ if read == 0 => return Ok(()),
            "/quit" | "/exit" => return Ok(()),
            "/reset" => chat.reset(),
            "" => {}
            question => match show(|on_text| chat.reply(question, options, on_text)) {
                // One message that is too long need not end the conversation.
                Err(error) if interactive && error.kind == ErrorKind::Input => {
                    note(&format!("error: {error}"))
                }
                Ok(true) => {}
                Ok(false) => return Ok(()),
                Err(error) => return Err(error),
            },
        }
        options.seed = options.seed.wrapping_add(1);
    }
}
