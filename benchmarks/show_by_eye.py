"""Twenty tensors of a pretrained model at 80 columns: show beside print, lovely-tensors and treescope.

It is for reading, and measures nothing. Run `python -m benchmarks.show_by_eye`.
"""

import lovely_tensors
import torch
import transformers
import treescope

import tensorprint as tp

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The quick brown fox jumps over the lazy dog near the river", "Tensors are hard to read"]


def collect_tensors() -> dict[str, torch.Tensor]:
    """Run one training step and one decode step, and return the tensors that a user would print."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    block, seen = model.transformer.h[2], {}
    block.attn.register_forward_pre_hook(
        lambda module, args, kwargs: seen.update(mask=kwargs["attention_mask"]), with_kwargs=True
    )
    block.mlp.act.register_forward_hook(lambda module, args, output: seen.update(gelu=output))
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    output = model(**batch, labels=labels, output_hidden_states=True, output_attentions=True)
    output.loss.backward()
    keys = output.past_key_values.layers[2].keys.detach()
    logits = output.logits.detach()
    scores = keys[:1] @ keys[:1].mT / 8 + seen["mask"][:1]
    return {
        "input_ids": batch.input_ids,
        "attention_mask": batch.attention_mask,
        "labels": labels,
        "additive_mask": seen["mask"],
        "bool_mask": seen["mask"] == 0,
        "embedding": model.transformer.wte.weight.detach(),
        "linear_weight": block.attn.c_proj.weight,
        "norm_weight": block.ln_1.weight.detach(),
        "bf16_bias": block.mlp.c_fc.bias.detach().bfloat16(),
        "hidden": output.hidden_states[3],
        "gelu": seen["gelu"],
        "masked_scores": scores,
        "attention": output.attentions[2].detach(),
        "key_cache": keys,
        "decode_keys": keys[:1, :, -1:],
        "logits": logits,
        "probabilities": logits[0, -1].softmax(-1),
        "loss": output.loss,
        "weight_grad": block.mlp.c_fc.weight.grad,
        "position_grad": model.transformer.wpe.weight.grad,
    }


def main() -> None:
    torch.set_printoptions(linewidth=80)
    for name, tensor in collect_tensors().items():
        printed = str(tensor).splitlines()
        print(f"{f' {name} ':=^80}", tp.render(name, tensor, line_width=80), sep="\n")
        print(f"-- print, first 4 of {len(printed)} lines", *printed[:4], sep="\n")
        print("-- lovely-tensors", lovely_tensors.lovely(tensor, color=False), sep="\n")
        print("-- treescope", treescope.render_to_text(tensor).splitlines()[0], sep="\n")


if __name__ == "__main__":
    main()
