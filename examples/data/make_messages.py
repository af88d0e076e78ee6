"""Writes messages.xlsx: a bakery's messages with their topics, and an inbox of new ones. It needs openpyxl."""

import random
from datetime import date, timedelta
from pathlib import Path

from openpyxl import Workbook
from openpyxl.styles import Font

MESSAGES = {
    "new order": """
Could I have 8 plain bagels on Monday, please? | Two sourdough loaves for Saturday morning if you can
I'd like a chocolate cake for twelve people next Friday. | Put me down for a dozen hot cross buns
Can you do 40 mini quiches for an office lunch on the 14th? | one rye, one spelt, collecting around 9
We need three trays of brownies for the school fair. | Please reserve six croissants for tomorrow
My daughter turns five on Sunday and wants a dinosaur cake. | Same as last week please, 20 rolls for the cafe
Would you set aside a lemon tart for me this afternoon? | I want to order a wedding cake, three tiers, for June
4 baguettes friday thanks | Could you make up a box of mixed pastries for ten?
I'd love two of the apple pies for the weekend. | Can I book a Christmas stollen already?
Hi, a large focaccia and some grissini for tonight please. | Our club would like 60 scones for the 3rd of May.
Keep a seeded loaf back for me, I'll be in at noon | Is it too late to get cupcakes made for Thursday? I need 24.
Looking to buy a gingerbread house as a present. | We'd like to start a weekly order of ten white loaves.
half a dozen doughnuts for the morning, jam not custard | Please bake me a carrot cake, no rush, any day next week.
Send over 30 burger buns for Saturday's barbecue. | I need a birthday cake with "Happy 80th Nan" on it.
Two cinnamon swirls and a flat loaf to pick up at 5 | Can I get the big cheesecake for Easter Sunday?
""",
    "change of order": """
Can you make that ten rolls instead of six? | Please cancel my cake for Saturday, the party is off.
I ordered rye but could I swap it for wholemeal? | Could I collect on Tuesday rather than Monday?
Add two more baguettes to my order please | We're away next week, so skip our usual loaves.
The name on the cake should be Aoife, I spelt it wrong. | Scrap the quiches, we'll just take the sandwiches.
Two more guests are coming. Can the cake be a size bigger? | Please move my pickup to the afternoon.
I booked the tart twice by mistake, drop one | Make the icing blue, not pink, if you haven't started.
Stop my standing order from the end of the month. | Sorry, we no longer need the scones.
Is it too late to switch the filling to raspberry? | The meeting has been postponed, can the pastries wait \
until the 9th?
Only half of what I asked for yesterday, please | My husband will collect the order instead of me.
Could you slice the loaves that I ordered earlier? | Forget the doughnuts, keep the rest.
I said Friday but I meant Thursday! | Please take the candles off my order.
Can we double Saturday's buns? | I'd like to call off the wedding cake tasting and the order.
Change mine from collection to a morning slot if possible | On second thoughts, vanilla sponge rather than chocolate.
Reduce our weekly rolls to 15 from now on. | Hold my order for a week, I'm in hospital.
""",
    "delivery": """
Where is my bread? It was due at eight. | Do you deliver to the villages north of the river?
The driver left the box at the wrong house. | What time will the van get to us tomorrow?
Nothing has arrived yet and the guests come at one. | Is there a minimum spend for having it brought round?
Please tell the courier to use the side gate. | Can you post biscuits abroad?
I got a text saying delivered but there's nothing on the step | How much is shipping to the city centre?
Nobody will be home, can it be left with a neighbour? | Is there a tracking link for my parcel?
Your van has been late three mornings running. | Do you drop off on Sundays?
The buzzer is broken, so the driver should ring me. | still waiting on today's rolls, any news?
Can a tiered cake survive the trip, or must I fetch it? | We've moved. The new address for drop-offs is 4 Mill Lane.
How far out do your bikes go? | The parcel has been stuck at the depot since Monday.
Could it come before 7am? We open early. | I missed the driver, will he come back?
Do you do same-day drop off? | Someone else's box turned up at our door.
Has my hamper been dispatched? | The road is closed for works, the van will have to come by the church.
When should I expect the cake to arrive? | Can you bring it up to the fourth floor?
""",
    "payment": """
I was charged twice for the same cake. | Can I have a VAT receipt for last week?
Do you take American Express? | The invoice says 42 but I was quoted 36.
My card was declined on your website. | When will the refund show in my account?
Could you send your bank details for the deposit? | My discount code isn't working at checkout.
Is it OK to pay cash when I collect? | We haven't had March's statement yet.
Please put our purchase order number on the bill. | There's a 3 pound fee on my receipt that I don't recognise.
Can I use a gift voucher online? | I think you gave me too much change this morning.
How much deposit do you need up front? | Our accounts team says the invoice is already settled.
Can we be billed monthly? | The payment link has expired, could you send a new one?
My loyalty points weren't taken off the total | Money left my account but I got no confirmation.
Do you accept Apple Pay in the shop? | I need to update the card that you have on file.
Can I split the cost over two cards? | What do I still owe you?
The direct debit came out a week early. | Please email a copy of the receipt, I lost mine.
Why was I billed for twelve when I had ten? | Is a cheque all right?
""",
    "allergies": """
Are there nuts in the carrot cake? | My son is coeliac. What can he safely eat?
Is the brioche made with real butter? I can't have dairy. | Do you use sesame anywhere in the kitchen?
Which of your cakes are vegan? | Does the glaze contain egg?
Is there gelatine in the mousse? | Could I see the ingredients of the seeded loaf?
One guest carries an EpiPen for peanuts. Is that a problem? | is the spelt ok for people who avoid wheat
Any soya in the dark chocolate? | Are the gluten-free things baked in a separate oven?
Is the pastry made with lard? We don't eat pork. | Do you have anything without sugar for a diabetic?
Is there alcohol in the fruit cake? | I'm lactose intolerant, what do you suggest?
Does marzipan count as a tree nut? My niece reacts to those. | Are your sausage rolls halal?
What oil are the doughnuts fried in? | Do the dried apricots have sulphites?
Is your food colouring made from insects? | Do you have an allergen sheet?
Is the cheese in the scones suitable for vegetarians? | I'm pregnant, is the egg in the tiramisu cooked?
Does the rye have any wheat flour in it? | Is there honey in the granola? It's for a baby.
Can traces of milk get into the baguettes? | Mustard brings me out in a rash. Is it in the quiche?
""",
    "opening hours": """
What time do you open on Saturdays? | Are you open on the bank holiday?
When do you close today? | Will the shop be shut between Christmas and New Year?
I came at 3 and the door was locked. Have your hours changed? | how early can i come in
Is the market stall there on Sundays too? | Do you close for lunch?
Are you still open? I'm ten minutes away. | When do you reopen after the refit?
Is there a late evening any day of the week? | Google says you're closed on Mondays, is that right?
What are your Easter hours? | Till when is the cafe side serving?
Are you taking a summer break this year? | Is anyone there before six in the morning?
Open tomorrow? | Does the station branch keep the same times?
With all this snow, is the shop open today? | What's the latest I can pop in on a Friday?
Which days are you closed? | Will you be trading on New Year's Day?
When do the winter hours start? | Are you there at weekends?
I finish work at 6.30, will I catch you? | What time do the shutters go up?
Are you shutting early for the carnival? | Is the bakery open on Good Friday?
""",
    "complaint": """
The loaf I bought this morning was stale. | There was a hair in my sandwich.
The cake looked nothing like the photo. | Your assistant was very rude to my mother.
The rolls were burnt underneath. | I found mould on the bread a day after buying it.
The croissants were raw in the middle. | I queued for 25 minutes while two staff chatted.
You spelt the name wrong on the cake and it spoiled the day. | The cream tasted sour.
Half the biscuits in the tin were broken. | The portions have shrunk and I'm not happy.
The tables in the cafe were filthy. | I asked for seeded and got plain, again.
Far too much salt in the focaccia this week. | There were wasps all over the pastries in the window.
The pie had hardly any filling. | We were all ill after eating the custard slices.
Really disappointed with the dry sponge. | I chipped a tooth on something hard in the granary.
The icing had melted and slid off by the time we opened the box. | Coffee was cold and nobody cared
Your sourdough isn't what it used to be. | The girl at the till handled money and then my bun with no gloves.
Three of the twelve cupcakes were missing from the box. | The bagels were like rubber.
I was ignored at the counter and walked out. | Worst eclair I've ever had, soggy all through.
""",
    "jobs": """
Are you hiring at the moment? | I've attached my CV for the baker's post.
My son is 16 and looking for Saturday work. | Do you take apprentices?
What does the counter role pay? | I applied two weeks ago and haven't heard back.
Could I do a week's work experience with you? | Is the driver vacancy still open?
I'm a trained pastry chef, new to the area and looking for a position. | Can I move my interview to Wednesday?
Do you need extra hands over Christmas? | What hours is the night shift in the advert?
Do I need a hygiene certificate to apply? | any part time shifts going
Who should I address my cover letter to? | I used to work for you. Could you give me a reference?
Would you sponsor a visa for an experienced baker? | I'd love to learn the trade, even unpaid at first.
When is the closing date for applications? | What should I wear for my trial shift?
I saw the Staff Wanted card in your window. | Is there summer work for students?
Do you need a cleaner in the evenings? | Thanks for seeing me yesterday. When will you decide on the role?
I have five years behind a coffee machine and would like to join your team. | Is the manager's job full time?
Our college is looking for placements for catering students. | I accept your offer and can start on the 1st.
""",
}
INBOX = """
Three granary loaves for Wednesday please | Is there any almond in the Bakewell slice?
The bread still isn't here and it's nearly ten. | You've taken the money twice from my account
Make it two cakes, not one | Are you open on Boxing Day? | The muffins were as hard as rocks.
I'm after a weekend job, do you have anything? | The cake came late and squashed, and I want my money back.
Do you sell your old flour sacks?
"""


def split(text: str) -> list[str]:
    return [message for line in text.strip().splitlines() for message in line.split(" | ")]


def main() -> None:
    labelled = [[message, topic] for topic, text in MESSAGES.items() for message in split(text)]
    random.Random(0).shuffle(labelled)
    workbook = Workbook()
    workbook.remove(workbook.worksheets[0])
    number = 0
    for name, own, rows in (
        ("Sorted", ["Message", "Topic"], labelled),
        ("Inbox", ["Message"], [[message] for message in split(INBOX)]),
    ):
        sheet = workbook.create_sheet(name)
        sheet.append([f"{name}: messages to the bakery (model-written)"])
        sheet.append([])
        sheet.append(["Ticket", "Received", *own])
        for cell in (*sheet[1], *sheet[3]):
            cell.font = Font(bold=True)
        for row in rows:
            number += 1
            sheet.append([number, date(2026, 3, 2) + timedelta(days=number // 4), *row])
            sheet.cell(sheet.max_row, 1).number_format = "00000"
        for column, width in (("B", 12), ("C", 70), ("D", 16)):
            sheet.column_dimensions[column].width = width
    workbook.save(Path(__file__).with_name("messages.xlsx"))


if __name__ == "__main__":
    main()
