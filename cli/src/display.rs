//! Figures, as people read them.

use hexquant_core::artifact::Provenance;
use hexquant_core::models::ModelConfig;
use hexquant_core::recipe::Summary;
use hexquant_core::report::{AudioQuality, Diagnostics, Figures, Quality, Report, Sample};
use hexquant_core::tasks;

/// Sizes are decimal, as they are everywhere in hexquant.
pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ ..1e6 => format!("{:.1} kB", bytes / 1e3),
        bytes @ ..1e9 => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.2} GB", bytes / 1e9),
    }
}

/// `bound` goes before the sizes, such as "at most ".
pub fn summary(summary: &Summary, model: &ModelConfig, bound: &str) -> String {
    format!(
        "{}\n{}",
        tensor_table(summary),
        totals(summary, model, bound)
    )
}

fn tensor_table(summary: &Summary) -> String {
    let width = summary
        .tensors
        .iter()
        .map(|tensor| tensor.name.len())
        .max()
        .unwrap_or(0);
    let row = |[name, shape, format, inputs, bits, rule]: [&str; 6]| {
        format!("{name:width$}  {shape:>13}  {format:17}  {inputs:6}  {bits:>5}  {rule}\n")
    };
    let mut text = row(["Tensor", "Shape", "Format", "Inputs", "Bits", "Rule"]);
    for tensor in &summary.tensors {
        let shape = format!("{} x {}", tensor.shape[0], tensor.shape[1]);
        let inputs = format!("{:?}", tensor.activations).to_lowercase();
        let bits = format!("{:.2}", tensor.bits_per_weight);
        text += &row([
            &tensor.name,
            &shape,
            &tensor.format,
            &inputs,
            &bits,
            &tensor.rule,
        ]);
    }
    text
}

fn totals(summary: &Summary, model: &ModelConfig, bound: &str) -> String {
    let bits = summary.bits_per_weight;
    let file = size(summary.file_bytes);
    let unit = tasks::of(model).position_name();
    let read = size(summary.bytes_per_token);
    // The formats are spelled as a recipe spells them, which is how they serialize.
    let kv_formats = serde_json::json!(summary.kv_formats)
        .to_string()
        .replace(['[', ']', '"'], "");
    let context = summary.context;
    let position = size(summary.kv_bytes_per_position);
    let cache = size(summary.kv_bytes_per_position * context as u64);
    let memory = size(summary.device_memory_bytes);
    let speed = summary.estimated_step_ms.map(speed).unwrap_or_default();
    format!(
        "Linear layers     {bound}{bits:.2} bits a weight\n\
         File              {bound}{file}\n\
         Read each {unit}   {bound}{read}\n\
         KV cache          {kv_formats}, {position} a position, {cache} for {context}\n\
         Device memory     {bound}{memory} with that cache\n\
         {speed}"
    )
}

fn speed(step_ms: f64) -> String {
    let tokens = 1000.0 / step_ms;
    format!(
        "Estimated speed   roughly {tokens:.0} tokens a second on a QCS9100, at {step_ms:.1} ms a step\n"
    )
}

pub fn provenance(provenance: &Provenance, model: &ModelConfig) -> String {
    let Provenance {
        hexquant_version,
        effort,
        seed,
        calibration_windows,
        calibration_window_len,
        ..
    } = provenance;
    let whose = match provenance.own_windows {
        None => String::new(),
        Some(0) => " of the built-in data".into(),
        Some(own) => format!(", {own} of them from the user's data"),
    };
    format!(
        "Made by hexquant {hexquant_version} on {}: effort {effort}, seed {seed}, \
         {calibration_windows} windows of {calibration_window_len} {}s{whose}.\n",
        provenance.device,
        tasks::of(model).position_name()
    )
}

pub fn standard_error(error: Option<f64>) -> String {
    error.map_or(String::new(), |error| format!(" ± {error:.4}"))
}

pub fn quality(quality: &Quality) -> String {
    let Quality {
        kl,
        kl_se,
        ppl,
        ref_ppl,
        top1,
        windows,
        window_len,
        tokens,
        by_position,
        ..
    } = quality;
    let extent = if *tokens == windows * window_len {
        format!("{windows} windows of {window_len} tokens")
    } else {
        format!("{tokens} scored tokens, in {windows} passages of up to {window_len}")
    };
    let kl_error = standard_error(*kl_se);
    let ppl_change = 100.0 * (ppl / ref_ppl - 1.0);
    let agreement = 100.0 * top1;
    let spans: Vec<String> = by_position
        .iter()
        .map(|span| format!("{}-{}: {:.3}", span.start, span.end - 1, span.kl))
        .collect();
    let spans = spans.join("  ");
    format!(
        "KL                {kl:.4}{kl_error}, over {extent}\n\
         Perplexity        {ppl:.2}, from {ref_ppl:.2} ({ppl_change:+.1}%)\n\
         Top-1 agreement   {agreement:.1}%\n\
         KL by position    {spans}\n"
    )
}

pub fn diagnostics(diagnostics: &Diagnostics) -> String {
    let Diagnostics {
        layer_errors,
        clipping,
    } = diagnostics;
    let percentages: Vec<String> = layer_errors
        .iter()
        .map(|error| format!("{:.1}", 100.0 * error))
        .collect();
    let layers = percentages.join(" ");
    let worst = match &clipping.worst_edge {
        Some(edge) if clipping.clipped_edges > 0 => {
            format!(
                "; {edge} reached {:.2} times its range",
                clipping.worst_ratio
            )
        }
        _ => String::new(),
    };
    format!(
        "Error by layer, % {layers}\nClipped ranges    {} of {}{worst}\n",
        clipping.clipped_edges, clipping.edges
    )
}

pub fn audio_quality(quality: &AudioQuality) -> String {
    let AudioQuality {
        sqnr_db,
        first_code_agreement,
        code_agreement,
        codebooks,
        seconds,
    } = quality;
    format!(
        "Decoder SQNR      {sqnr_db:.1} dB, over {seconds:.0} s of audio\n\
         Codes that agree  {:.1}% in the first codebook, {:.1}% in all {codebooks}\n",
        100.0 * first_code_agreement,
        100.0 * code_agreement
    )
}

pub fn report(report: &Report) -> String {
    let sections = ReportSections::new(&report.figures);
    let data = sections.data;
    let mut text = format!("\nOn the built-in {data} that calibration never sees:\n");
    text += &sections.built_in;
    text += &diagnostics(&report.diagnostics);
    if let Some(own) = sections.own {
        text += &format!("\nOn a held-out part of your {data}:\n{own}");
    }
    text + &format!("\n{}\n", report.verdict)
}

/// The parts of a report that differ between text and speech.
struct ReportSections {
    /// What the data is called.
    data: &'static str,
    /// The figures on the built-in data, and on the user's own.
    built_in: String,
    own: Option<String>,
}

impl ReportSections {
    fn new(figures: &Figures) -> Self {
        match figures {
            Figures::Text {
                quality: built_in,
                own_data,
                sample: Sample { prompt, answer },
            } => {
                let sample = format!("Sample            {prompt:?} -> {answer:?}\n");
                Self {
                    data: "text",
                    built_in: quality(built_in) + &sample,
                    own: own_data.as_deref().map(quality),
                }
            }
            Figures::Audio { quality, own_data } => Self {
                data: "speech",
                built_in: audio_quality(quality),
                own: own_data.as_ref().map(audio_quality),
            },
        }
    }
}
