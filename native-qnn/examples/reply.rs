use hexquant_qnn::{GenerationOptions, Model, Result, Settings};

fn main() -> Result<()> {
    let path = std::env::args().nth(1).unwrap_or("model.hexq".into());
    // On a Snapdragon this finds the NPU, and compiles for it once.
    let model = Model::open(path.as_ref(), Settings::default())?;
    let mut chat = model.chat(Some("Be brief."))?;
    let question = "What is the capital of France?";
    let reply = chat.reply(question, GenerationOptions::default(), |text| {
        print!("{text}");
        true // False would stop the reply.
    })?;
    println!("\n{} tokens on {}", reply.tokens, model.device_name());
    Ok(())
}
