//! `hexquant run` and `hexquant chat`.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use clap::Args;
use hexquant_core::runtime::{Generation, GenerationOptions, Prompt, Reply, StopReason};
use hexquant_core::{ErrorKind, Result, error};
use hexquant_qnn::{Chat, Model};
use serde_json::json;

use crate::arguments::Target;
use crate::terminal::{Reader, give_notices, note, print, print_if_read};

/// Windows puts this at the start of text that it pipes to a program.
const BYTE_ORDER_MARK: char = '\u{feff}';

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
    /// The tokens to guess ahead in each step, up to 31 [default: 3 on the HTP, or 31 while the reply copies, and none in the simulator]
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
    /// Print one JSON object, with the reply and its figures
    #[arg(long)]
    json: bool,
}

impl ChatArguments {
    fn options(&self) -> Result<GenerationOptions> {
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
        Ok(options)
    }

    fn open(&self) -> Result<Model> {
        self.target.open(&self.artifact, self.context)
    }
}

pub async fn run(arguments: RunArguments) -> Result<()> {
    let options = arguments.common.options()?;
    let mut model = arguments.common.open()?;
    let prompt = if arguments.raw {
        Prompt::Raw(arguments.prompt)
    } else {
        Prompt::question(arguments.common.system.as_deref(), &arguments.prompt)
    };
    let tokenizer = model.artifact.tokenizer().await?;
    let mut generation = Generation::from_prompt(&tokenizer, &prompt, options)?;
    let needed = generation.context_needed(model.artifact.language()?.max_position_embeddings)?;

    announce(&mut model);
    let mut loaded = model.language_for_reply(generation.prompt_len(), needed)?;
    give_notices(&mut model);

    if arguments.json {
        let reply = generation.stream(&mut *loaded, |_| true).await?;
        let object = json!({
            "text": reply.text,
            "stop_reason": reply.stop_reason,
            "prompt_tokens": generation.prompt_len(),
            "tokens": reply.tokens,
            "reply_steps": reply.steps.saturating_sub(1),
        });
        return print(&format!("{object}\n"));
    }
    let mut printer = ReplyPrinter::new();
    let reply = generation
        .stream(&mut *loaded, |text| printer.print(text))
        .await?;
    printer.finish(&reply)?;
    Ok(())
}

pub fn chat(arguments: ChatArguments) -> Result<()> {
    let mut options = arguments.options()?;
    let mut model = arguments.open()?;
    announce(&mut model);
    let mut chat = model.chat(arguments.system.as_deref())?;
    give_notices(&mut model);

    let interactive = std::io::stdin().is_terminal();
    if interactive {
        note("Type a message. /reset starts again, and /quit ends.");
    }
    while let Some(message) = read_message(interactive)? {
        match message.as_str() {
            "/quit" | "/exit" => break,
            "/reset" => chat.reset(),
            "" => {}
            question => match answer(&mut chat, question, options) {
                Ok(Reader::Present) => {}
                Ok(Reader::Gone) => break,
                // One message that is too long need not end the conversation.
                Err(error) if interactive && error.kind == ErrorKind::Input => {
                    note(&format!("error: {error}"));
                }
                Err(error) => return Err(error),
            },
        }
        // A question that is asked again should not draw the same random numbers.
        options.seed = options.seed.wrapping_add(1);
    }
    Ok(())
}

/// The next line of stdin, or `None` at its end.
fn read_message(interactive: bool) -> Result<Option<String>> {
    if interactive {
        _ = write!(std::io::stderr(), "\n> ");
    }
    let mut line = String::new();
    let len = std::io::stdin()
        .read_line(&mut line)
        .map_err(|cause| error!(Input, "the message can't be read: {cause}"))?;
    if len == 0 {
        return Ok(None);
    }
    let message = line.trim_start_matches(BYTE_ORDER_MARK).trim();
    Ok(Some(message.into()))
}

fn answer(chat: &mut Chat, question: &str, options: GenerationOptions) -> Result<Reader> {
    let mut printer = ReplyPrinter::new();
    let reply = chat.reply(question, options, |text| printer.print(text))?;
    printer.finish(&reply)
}

fn announce(model: &mut Model) {
    let may_compile = model.htp().is_some() && !model.is_compiled();
    let wait = if may_compile {
        ". The first time, compiling takes a while."
    } else {
        ""
    };
    note(&format!("Running on {}{wait}", model.device_name()));
    give_notices(model);
}

/// Prints a reply as it comes, and then its figures.
struct ReplyPrinter {
    /// A listener can't return an error, so the outcome of the last write waits here.
    last_write: Result<Reader>,
}

impl ReplyPrinter {
    fn new() -> Self {
        Self {
            last_write: Ok(Reader::Present),
        }
    }

    /// Prints a piece of text, and says whether the reply should go on.
    fn print(&mut self, text: &str) -> bool {
        self.last_write = print_if_read(text);
        matches!(self.last_write, Ok(Reader::Present))
    }

    fn finish(self, reply: &Reply) -> Result<Reader> {
        let reader = match self.last_write? {
            Reader::Present => print_if_read("\n")?,
            Reader::Gone => Reader::Gone,
        };
        note_figures(reply);
        Ok(reader)
    }
}

fn note_figures(reply: &Reply) {
    let Reply {
        tokens,
        steps,
        forgotten,
        tokens_per_second,
        ..
    } = *reply;
    let first = reply.time_to_first_token.as_secs_f32();
    let ending = match reply.stop_reason {
        Some(StopReason::MaxTokens) => ", stopped by --max-tokens",
        Some(StopReason::ContextFull) => ", stopped because the context is full",
        Some(StopReason::End) | None => "",
    };
    note(&format!(
        "{tokens} tokens in {steps} steps: the first after {first:.2} s, then {tokens_per_second:.1} a second{ending}"
    ));
    if forgotten > 0 {
        note(&format!(
            "The context was full, so the oldest exchanges were forgotten: {forgotten} of them."
        ));
    }
}
