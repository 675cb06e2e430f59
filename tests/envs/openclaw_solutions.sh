# Line by line, a solution to each task in clawloop/envs/openclaw/tasks.jsonl.
sort -fsu names.txt > sorted.txt
awk '$3>=500' access.log | wc -l
sed -i.bak 's/"web": {"port": 8080/"web": {"port": 8443/' config.json
find build -name '*.tmp' -type f -delete
echo '[{"name":"Okafor, Ada","age":36},{"name":"Lin","age":7}]' > people.json
echo 'module.exports=a=>{const s=[...a].sort((x,y)=>x-y),m=s.length>>1;return s.length%2?s[m]:(s[m-1]+s[m])/2}' > median.js
printf '#!/bin/sh\necho "Hello, ${1:-world}!"\n' > greet.sh; chmod +x greet.sh
sort -u invoices.csv | awk -F, 'tolower($3)=="paid"{s+=$2}END{print s}'
for f in photos/*.jpeg; do mv "$f" "${f%.jpeg}.jpg"; done
echo 1.5.0 > VERSION; printf '## 1.5.0\n- CSV export\n' | cat - CHANGELOG.md > c; mv c CHANGELOG.md; echo v1.5.0 > docs/latest.txt
grep -rl 'function parseDate(' src
sed -i.bak 's/getUser(/fetchUser(/; s/getUser,/fetchUser,/' api.js app.js
cat parts/part1.txt parts/part2.txt parts/part10.txt > book.txt
sed 's/=.*/=/' .env > .env.example
grep -vixFf replied.txt invited.txt > remind.txt
tar --exclude .cache -czf site.tar.gz site
echo '{"theme":"dark","fonts":["Inter","Mono"],"url":"http://example.com/a,]"}' > settings.json
printf '2024-02-01 kickoff\n2024-11-09 review, 3/4 done\n2025-12-31 launch\n' > events.txt
tr -cs 'A-Za-z' '\n' < story.txt | tr A-Z a-z | sort | uniq -c | sort -rn | awk 'NR==1{print $2}'
mkdir out; cp config.sample config; ./build.sh
(echo region,units; awk -F, 'NR>1{s[$1]+=$2}END{for(r in s)print r","s[r]}' sales.csv | sort -t, -k2 -rn) > totals.csv
printf 'arrow 1.3\nclick 8.10\nrich 14.0\nyarl 1.9\n' > packages.txt
printf 'faq.md\nREADME.md\n' > broken.txt
printf '%s' 'module.exports=t=>t.normalize("NFD").replace(/\p{M}/gu,"").toLowerCase().match(/[a-z0-9]+/g).join("-")' > slug.js
