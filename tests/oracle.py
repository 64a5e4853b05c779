"""The networks layer by layer, as the paper describes them, on the weights of p2v's modules."""

import torch
import torch.nn.functional as F


def batch_norm(layer, x):
    rows = F.batch_norm(
        x.flatten(0, -2), layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.training
    )
    return rows.view_as(x)


def tokenizer(net, patches):
    local = net.widen(batch_norm(net.norm1, net.lift(patches)).relu())
    both = torch.cat([local.max(2, keepdim=True).values.expand_as(local), local], 3)
    return net.project(batch_norm(net.norm2, net.mix(both)).relu()).max(2).values


def states(net, x, position):
    outputs = []
    for block in net.blocks:
        x = x + position
        q, k, v = block.qkv(block.norm1(x)).unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + block.merge(((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = x + block.contract(F.gelu(block.expand(block.norm2(x))))
        outputs.append(x)
    return outputs


def transformer(net, x, position):
    return net.norm(states(net, x, position)[-1])


def farthest(points, count, start):
    picks, distances = [int(start)], (points[:, None] - points).square().sum(2)
    while len(picks) < count:
        gaps = distances[picks].amin(0)
        gaps[picks] = -1
        picks.append(int(gaps.argmax()))
    return picks


def patches(points, centers, size):
    nearest = torch.cdist(centers, points).topk(size, largest=False).indices
    return torch.stack([cloud[index] for cloud, index in zip(points, nearest)]) - centers[:, :, None]


def point2vec_loss(task, points, centers, mask):
    backbone, (batch, _, dim) = task.backbone, (*mask.shape, task.backbone.dim)
    tokens = tokenizer(backbone.tokenizer, patches(points, centers, backbone.patch_size))
    position = backbone.position(centers)
    with torch.no_grad():
        top = states(task.teacher, tokens, position)[-task.settings.teacher.target_layers :]
        targets = F.layer_norm(torch.stack([F.layer_norm(state, [dim]) for state in top]).mean(0), [dim])
    if task.settings.mask.shown_to_student:
        x = transformer(backbone.encoder, torch.where(mask[..., None], task.mask_token, tokens), position)
    else:
        visible = (values[~mask].view(batch, -1, dim) for values in (tokens, position))
        x = task.mask_token.expand_as(tokens).index_put([~mask], transformer(backbone.encoder, *visible).flatten(0, 1))
    x = transformer(task.decoder, x, position) if task.decoder else x
    return F.smooth_l1_loss(task.regressor(x[mask]), targets[mask], beta=2)


def part_logits(head, tokens, centers, points, one_hot):
    nearest = torch.cdist(points, centers).square().topk(3, largest=False)
    shares = F.normalize(1 / (nearest.values + torch.finfo(torch.float32).eps), p=1, dim=2)
    local = (torch.stack([own[index] for own, index in zip(tokens, nearest.indices)]) * shares[..., None]).sum(2)
    local = head.local(head.propagate(torch.cat([points, local], 2)).flatten(0, 1)).unflatten(0, points.shape[:2])
    whole = torch.cat([tokens.amax(1), tokens.mean(1), head.category(one_hot)], 1)
    both = torch.cat([local, whole[:, None].expand(-1, points.shape[1], -1)], 2)
    return head.output(head.combine(both).flatten(0, 1)).unflatten(0, points.shape[:2])
