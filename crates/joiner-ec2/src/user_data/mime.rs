//! The multipart documents that cloud-init and nodeadm read.

use mail_parser::{Message, MessageParser, MessagePart, MimeHeaders, PartType};

pub const SHELL_SCRIPT: &str = "text/x-shellscript; charset=\"us-ascii\"";

pub fn part(content_type: &str, body: &str) -> String {
    format!("Content-Type: {content_type}\n\n{body}")
}

/// `None` if the text does not start like MIME.
fn parse(text: &str) -> Result<Option<Message<'_>>, String> {
    if !text.starts_with("MIME-Version:") && !text.starts_with("Content-Type:") {
        return Ok(None);
    }
    let message = MessageParser::default().parse(text).filter(|message| message.root_part().is_multipart());
    message
        .map(Some)
        .ok_or("spec.userData starts like MIME, but is not multipart with a boundary that its parts use".into())
}

/// The user's parts, each with its headers. `plain_type` types text that is no MIME. With `decode`, each part is taken
/// out of its transfer encoding and keeps only its type.
pub fn own_parts(text: &str, plain_type: &str, decode: bool) -> Result<Vec<String>, String> {
    let start = text.trim_start();
    let Some(message) = parse(start)? else {
        let content_type = if start.starts_with("#cloud-config") { "text/cloud-config" } else { plain_type };
        return Ok((!start.is_empty()).then(|| part(content_type, text)).into_iter().collect());
    };
    let leaves = message.parts.iter().filter(|part| !matches!(part.body, PartType::Multipart(_)));
    let rewrite = |leaf: &MessagePart| {
        let content_type = leaf.content_type();
        let kind = content_type
            .map_or("text/plain".into(), |kind| format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or("plain")));
        // Any other character set has been decoded.
        let charset = content_type
            .and_then(|kind| kind.attribute("charset"))
            .filter(|name| ["us-ascii", "utf-8"].contains(&&*name.to_lowercase()));
        let full_type = charset.map_or(kind.clone(), |name| format!("{kind}; charset=\"{name}\""));
        let text = match decode {
            true => str::from_utf8(leaf.contents()).ok().map(|body| part(&full_type, body)),
            false => start.get(leaf.raw_header_offset() as usize..leaf.raw_end_offset() as usize).map(str::to_owned),
        };
        text.ok_or(format!("the {kind} part of spec.userData is not text"))
    };
    leaves.map(rewrite).collect()
}

/// The boundary is one that no part holds.
pub fn join(mut parts: Vec<String>) -> String {
    parts.iter_mut().for_each(|part| part.retain(|c| c != '\r'));
    let mut boundary = "//".to_owned();
    while parts.iter().any(|part| part.contains(&format!("--{boundary}"))) {
        boundary.push('x');
    }
    let parts: Vec<String> = parts.iter().map(|part| format!("--{boundary}\n{part}\n")).collect();
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"{boundary}\"\n\n{}--{boundary}--\n",
        parts.concat()
    )
}
