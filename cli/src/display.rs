//! Figures, as people read them.

use hexquant_core::artifact::Provenance;
use hexquant_core::recipe::Summary;
use hexquant_core::report::{AudioQuality, Diagnostics, Figures, Quality, Report, Sample};

/// Decimal, as sizes are everywhere in hexquant.
pub fn size(bytes: u64) -> String {
    match bytes as f64 {
        bytes @ ..1e6 => format!("{:.1} kB", bytes / 1e3),
        bytes @ ..1e9 => format!("{:.1} MB", bytes / 1e6),
        bytes => format!("{:.2} GB", bytes / 1e9),
    }
}

fn unit(codec: bool) -> &'static str {
    if codec { "frame" } else { "token" }
}

/// `bound` goes before the sizes, such as "at most ".
pub fn summary(summary: &Summary, bound: &str) -> String {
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
        let (shape, bits) = (
            format!("{} x {}", tensor.shape[0], tensor.shape[1]),
            format!("{:.2}", tensor.bits_per_weight),
        );
        text += &row([
            &tensor.name,
            &shape,
            &tensor.format,
            &format!("{:?}", tensor.activations).to_lowercase(),
            &bits,
            &tensor.rule,
        ]);
    }
    let kv_formats = serde_json::json!(summary.kv_formats)
        .to_string()
        .replace(['[', ']', '"'], "");
    text + &format!(
        "\nLinear layers     {bound}{:.2} bits a weight\nFile              {bound}{}\nRead each {}   {bound}{}\n\
         KV cache          {kv_formats}, {} a position, {} for {}\nDevice memory     {bound}{} with that cache\n",
        summary.bits_per_weight,
        size(summary.file_bytes),
        unit(summary.codec),
        size(summary.bytes_per_token),
        size(summary.kv_bytes_per_position),
        size(summary.kv_bytes_per_position * summary.context as u64),
        summary.context,
        size(summary.device_memory_bytes),
    )
}

pub fn provenance(provenance: &Provenance, codec: bool) -> String {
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
        unit(codec)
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
    let extent = match *tokens == windows * window_len {
        true => format!("{windows} windows of {window_len} tokens"),
        false => format!("{tokens} scored tokens, in {windows} passages of up to {window_len}"),
    };
    let positions = by_position
        .iter()
        .map(|span| format!("{}-{}: {:.3}", span.start, span.end - 1, span.kl));
    format!(
        "KL                {kl:.4}{}, over {extent}\n\
         Perplexity        {ppl:.2}, from {ref_ppl:.2} ({:+.1}%)\nTop-1 agreement   {:.1}%\nKL by position    {}\n",
        standard_error(*kl_se),
        100.0 * (ppl / ref_ppl - 1.0),
        100.0 * top1,
        Vec::from_iter(positions).join("  ")
    )
}

pub fn diagnostics(
    Diagnostics {
        layer_errors,
        clipping,
    }: &Diagnostics,
) -> String {
    let layers = Vec::from_iter(
        layer_errors
            .iter()
            .map(|error| format!("{:.1}", 100.0 * error)),
    )
    .join(" ");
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
    let (data, built_in, own) = match &report.figures {
        Figures::Text {
            quality: figures,
            own_data,
            sample: Sample { prompt, answer },
        } => {
            let sample = format!("Sample            {prompt:?} -> {answer:?}\n");
            (
                "text",
                quality(figures) + &sample,
                own_data.as_deref().map(quality),
            )
        }
        Figures::Audio { quality, own_data } => (
            "speech",
            audio_quality(quality),
            own_data.as_ref().map(audio_quality),
        ),
    };
    let own = own.map_or(String::new(), |own| {
        format!("\nOn a held-out part of your {data}:\n{own}")
    });
    let diagnostics = diagnostics(&report.diagnostics);
    format!(
        "\nOn the built-in {data} that calibration never sees:\n{built_in}{diagnostics}{own}\n{}\n",
        report.verdict
    )
}
